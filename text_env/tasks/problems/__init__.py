"""Making problems from rows or seeds, and giving each its split."""
