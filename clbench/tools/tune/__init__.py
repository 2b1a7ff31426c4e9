"""Search a strategy's strengths with Optuna, on validation data."""
