"""Each task shuffles the pixels of the same images in its own way."""
