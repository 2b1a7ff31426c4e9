"""Continual reinforcement learning on Gymnasium environments. Running it needs the rl extra."""
