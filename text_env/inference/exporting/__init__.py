"""The parts of an export: its files, weights, chat template, defaults, model card and upload."""
