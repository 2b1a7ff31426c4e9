"""The built-in strategies, one file each. They use only clbench's public names."""
