"""Networks that scenarios share."""
