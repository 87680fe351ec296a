"""The built-in rewards for answers, and reward functions in TRL's form."""
