"""Example plugins for clbench."""
