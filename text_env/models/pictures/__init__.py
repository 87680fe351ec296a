"""Turns pictures into tokens with a model's processor, and into embeddings with its vision tower."""
