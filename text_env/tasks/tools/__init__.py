"""Wrapping a callable as a tool, with a schema and validated arguments."""
