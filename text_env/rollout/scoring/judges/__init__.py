"""LLM judges, which score finished episodes against a rubric."""
