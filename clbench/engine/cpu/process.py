"""Process-wide settings that make the CPU fast. Each lasts only as long as a run."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from clbench.core.threads import CAN_STOP_THREADS

_C: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_HAS_OPENMP = hasattr(_C, "GOMP_parallel")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**28
_GLIBC_CEILING = 2**25
_ROOM_FOR_FENV = 128


@contextmanager
def thread_count(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def tuned_process() -> Iterator[None]:
    """Flush denormals, and keep freed memory for reuse.

    The moments of dead units decay into denormals, which many processors handle slowly. And
    glibc hands large blocks back to the system, so that each step faults their pages in again.
    """
    was_flushing = (torch.tensor(1e-30) * 1e-10).item() == 0
    _flush_denormals(True)
    _keep_freed_blocks(_KEPT_BYTES)
    try:
        yield
    finally:
        _flush_denormals(was_flushing)
        # Left alone, glibc raises its threshold up to this. Once set, it can't adapt again.
        _keep_freed_blocks(_GLIBC_CEILING)


def _flush_denormals(flush: bool) -> None:
    """The mode is each thread's own, and a new thread inherits it. So tell all of PyTorch's."""
    torch.set_flush_denormal(flush)
    if _HAS_OPENMP:
        modes = ctypes.create_string_buffer(_ROOM_FOR_FENV)
        _C.fegetenv(modes)
        _C.GOMP_parallel(_C.fesetenv, modes, torch.get_num_threads(), 0)


def _keep_freed_blocks(largest: int) -> None:
    users_own = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_THRESHOLD_" in os.environ for name in ("MMAP", "TRIM")
    )
    if platform.libc_ver()[0] == "glibc" and not users_own:
        _C.mallopt(_M_MMAP_THRESHOLD, largest)
        _C.mallopt(_M_TRIM_THRESHOLD, 2 * largest)
        _C.malloc_trim(2 * largest)


def can_fork() -> bool:
    """A copy of this process can't use a GPU's driver, nor on macOS the system's libraries."""
    return CAN_STOP_THREADS and not torch.accelerator.is_available()
