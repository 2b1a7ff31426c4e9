"""The version of what the core computes. It is part of every run's identity.

Raise it with any change that moves a result by more than rounding, and then store the golden runs'
new results with `python tests/golden.py`.
"""

NUMERICS = 2
