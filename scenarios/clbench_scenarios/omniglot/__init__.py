"""One task for each of Omniglot's alphabets."""
