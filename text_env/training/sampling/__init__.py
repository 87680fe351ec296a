"""Which problems a training step gets, and playing them with the current policy."""
