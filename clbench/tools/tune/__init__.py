"""Search a strategy's strengths on validation data."""
