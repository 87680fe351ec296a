"""A small untrained model whose tokenizer is fitted to one task, for training from scratch on a CPU."""
