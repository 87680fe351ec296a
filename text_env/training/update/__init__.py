"""From scored episodes to changed weights: the update, its optimiser, KL penalty and metrics."""
