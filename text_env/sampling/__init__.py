"""Who writes the turns of an episode."""
