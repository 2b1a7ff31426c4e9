"""Graphs, and kernels in Triton, for NVIDIA's GPUs."""
