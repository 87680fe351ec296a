"""Word problems, and a sandboxed interpreter to solve them with."""
