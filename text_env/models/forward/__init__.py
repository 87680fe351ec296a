"""Forward passes over packed contexts, and the log-probabilities that they give."""
