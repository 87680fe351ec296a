"""Data formats: reading files into rows, and checking what is in them."""
