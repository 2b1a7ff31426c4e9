"""What is too much to ask, and what the machine grants this job. Refusals need no PyTorch."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from clbench.errors import ClbenchError, Refused

MOST_RUNS = 100_000
MOST_VISITS = 10_000
"""A run's matrix has a cell for each visit and task."""
MOST_THREADS = 1024
LARGEST_COUNT = 10**9
"""For a whole-number setting that has a lower bound and no upper one, such as `steps`."""

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def require_runs(count: int) -> None:
    if count > MOST_RUNS:
        raise ClbenchError(f"That is {count:,} runs, and one command takes at most {MOST_RUNS:,}.")


def require_memory(size: float, what: str, limit: int | None = None) -> None:
    """Refuse `what`, before it is allocated, if its `size` in bytes is more than this job has."""
    if size > (limit := limit or memory_limit()):
        needed, granted = (f"{gb:,.{int(gb < 10)}f} GB" for gb in (size / 1e9, limit / 1e9))
        raise Refused(f"{what} needs about {needed} of memory, and this job may use {granted}.")


def memory_limit() -> int:
    """Return the least of the machine's memory, the container's or Slurm job's, and `ulimit`."""
    limits = [psutil.virtual_memory().total]
    if sys.platform == "linux":
        limits += [psutil.Process().rlimit(k)[0] for k in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
    for name in ("memory.max", "memory.limit_in_bytes"):
        limits += [int(text) for text in _cgroup_values("memory", name) if text.isdigit()]
    return min(limit for limit in limits if limit > 0)


def cpu_quota() -> float:
    """Return the cores' worth of time that a container grants. PyTorch sees all of the host's."""
    pairs = [text.split() for text in _cgroup_values("cpu", "cpu.max")]
    old = (_cgroup_values("cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    pairs += map(list, zip(*old, strict=True))
    return min((int(time) / int(per) for time, per in pairs if time.isdigit()), default=math.inf)


def _cgroup_values(controller: str, name: str) -> Iterator[str]:
    """Read a file of this process's control group and of those above it, in cgroups v1 or v2."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError):
                    yield (_CGROUPS / controllers / group / name).read_text().strip()
