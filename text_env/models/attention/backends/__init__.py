"""The ways to compute attention over a prefix tree, one in each file."""
