"""What plugins import: tasks, networks, strategies and the terms that they add."""
