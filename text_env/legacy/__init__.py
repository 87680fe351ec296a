"""The API of trl 0.11.4, as thin classes over the same sampler and update."""
