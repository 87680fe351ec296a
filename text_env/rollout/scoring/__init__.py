"""Scoring finished episodes: batch rewards, judges, and the charge for failing."""
