"""The built-in scenarios. They use only clbench's public names."""
