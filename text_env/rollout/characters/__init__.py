"""The characters of an episode: other models, endpoints and functions that a simulation asks."""
