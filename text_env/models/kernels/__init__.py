"""Faster replacements for a model's linear layers, LoRA layers and norms."""
