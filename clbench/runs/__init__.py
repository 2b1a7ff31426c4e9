"""Training runs, and keeping them on disk."""
