"""PyTorch's OpenMP threads, which spin for milliseconds after each operation."""

import ctypes
import sys

import torch  # noqa: F401  # It loads OpenMP.

_C = ctypes.CDLL(None) if sys.platform == "linux" else None
CAN_STOP_THREADS = hasattr(_C, "GOMP_parallel") and hasattr(_C, "omp_pause_resource_all")


def stop_idle_threads() -> None:
    """Free the cores for a simulator's own threads. PyTorch's next operation starts new ones."""
    if _C and CAN_STOP_THREADS:
        _C.omp_pause_resource_all(1)
