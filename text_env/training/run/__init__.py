"""A whole training run: setting up, resuming, checkpoints and the dry run."""
