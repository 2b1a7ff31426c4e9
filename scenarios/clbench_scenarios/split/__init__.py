"""Each task is a few classes of one data set."""
