"""The `forecast` task: the probability of large hail, from a sounding."""
