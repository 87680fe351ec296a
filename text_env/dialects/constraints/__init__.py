"""Constraints on the tokens of a turn: a list of legal calls, or a grammar of the tools' schemas."""
