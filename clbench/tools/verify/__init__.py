"""Judge runs against published numbers, and against our own reference runs."""
