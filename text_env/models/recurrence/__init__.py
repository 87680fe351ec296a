"""Recurrent layers over a prefix tree, so that hybrid models take the fast path."""
