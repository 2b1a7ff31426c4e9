"""Readers of the data sets behind the scenarios."""
