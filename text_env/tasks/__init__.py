"""What a model is asked to do: tasks, simulations and their tools."""
