"""Loading a model from the hub, a folder or Python, with its precision and its LoRA adapter."""
