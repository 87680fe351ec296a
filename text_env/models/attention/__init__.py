"""Attention over a prefix tree, in place of the model's own. `selection.py` chooses the back end."""
