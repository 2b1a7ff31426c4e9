"""The training loop, and the optimisations that leave its result unchanged."""
