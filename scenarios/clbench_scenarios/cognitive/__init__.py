"""The 20 cognitive tasks of Masse et al. 2018, after Yang et al."""
