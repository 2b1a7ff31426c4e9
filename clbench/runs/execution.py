"""Where and how runs are computed. None of it is part of a run's identity."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import platformdirs
import torch

from clbench.engine.cpu.process import thread_count, tuned_process
from clbench.errors import ClbenchError, require_extra, unknown
from clbench.limits import MOST_THREADS, cpu_quota


@dataclass(frozen=True)
class Execution:
    out: Path
    data_dir: Path
    device: torch.device
    engine: str = "auto"
    threads: int | None = None
    keep_model: bool = False
    tensorboard: bool = False
    stacked: bool = False
    dtype: torch.dtype = torch.float32

    @classmethod
    def choose(
        cls,
        out: str | Path = "results/runs",
        data_dir: str | Path | None = None,
        device: str = "auto",
        engine: str = "auto",
        threads: int | None = None,
        keep_model: bool = False,
        tensorboard: bool = False,
    ) -> "Execution":
        if engine not in ("auto", "reference"):
            raise unknown("engine", engine, ("auto", "reference"))
        if device not in ("auto", "cpu", "cuda"):
            raise unknown("device", device, ("auto", "cpu", "cuda"))
        if threads is not None and not 1 <= threads <= MOST_THREADS:
            raise ClbenchError(f"The number of threads must be from 1 to {MOST_THREADS:,}.")
        if device == "cuda" and not torch.cuda.is_available():
            raise ClbenchError("PyTorch finds no CUDA device here. Use --device cpu.")
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        data = data_dir or os.environ.get("CLBENCH_DATA") or platformdirs.user_cache_dir("clbench")
        if tensorboard:
            require_extra("tensorboard", "tensorboard")
        folders = Path(out).expanduser(), Path(data).expanduser()
        return cls(*folders, torch.device(device), engine, threads, keep_model, tensorboard)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Set the process up for training, and afterwards leave it as the caller had it."""
        tuning = nullcontext() if self.engine == "reference" else tuned_process()
        gpu = _using_gpu(self.device) if self.device.type == "cuda" else nullcontext()
        with thread_count(self.threads), tuning, gpu:
            yield

    def describe(self) -> dict[str, Any]:
        on_gpu = self.device.type == "cuda"
        backends: Any = torch.backends
        return {
            "device": self.device.type,
            "hardware": torch.cuda.get_device_name(self.device) if on_gpu else platform.machine(),
            "threads": torch.get_num_threads(),
            "engine": self.engine,
            "stacked": self.stacked,
            "precision": {
                "dtype": str(self.dtype).removeprefix("torch."),
                "tf32_products": on_gpu and backends.cuda.matmul.fp32_precision == "tf32",
                "tf32_cudnn": on_gpu and backends.cudnn.conv.fp32_precision == "tf32",
            },
            "versions": {"python": platform.python_version()}
            | {name: version(name) for name in ("clbench", "torch", "numpy", "numba")},
        }


def cores() -> int:
    """Return PyTorch's threads, which follow OMP_NUM_THREADS and affinity, within any quota."""
    return max(1, int(min(torch.get_num_threads(), cpu_quota())))


@contextmanager
def _using_gpu(device: torch.device) -> Iterator[None]:
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False  # Exact resume needs both.
    try:
        with torch.cuda.device(device):
            yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
