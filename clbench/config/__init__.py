"""From names, settings and study files to the full description of each run."""
