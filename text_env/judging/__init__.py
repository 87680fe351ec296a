"""A model that marks episodes against a rubric."""
