"""How calls, results and answers are written."""
