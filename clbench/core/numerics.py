"""The version of what the core computes. It is part of every run's identity."""

NUMERICS = 2
