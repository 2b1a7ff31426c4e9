"""Scenarios on any labelled data, and the benchmarks that are built on them."""
