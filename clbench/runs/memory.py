"""Refuse what can't fit, before it is allocated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from clbench.errors import ClbenchError
from clbench.limits import memory_limit, require_memory

# The model, its untrained copy, and a checkpoint on its way to the disk, twice.
_COPIES_OF_ALL = 4
# Gradient, two moments, start, stiffness, path integral, importance and the trace.
_COPIES_OF_TRAINED = 8


def require_room(
    whole: Callable[[], nn.Module], trained: Callable[[], nn.Module], device: torch.device, run: str
) -> None:
    """`whole` builds the network, and `trained` the part of it that trains at one time."""
    total = sum(parameter.numel() for parameter in _built(whole).parameters())
    active = sum(p.numel() for p in _built(trained).parameters() if p.requires_grad)
    what = f"{run}, with {total:,} parameters,"
    require_memory(training_bytes(total, active), what, capacity(device))


def training_bytes(weights: int, trained: int) -> int:
    return torch.float32.itemsize * (_COPIES_OF_ALL * weights + _COPIES_OF_TRAINED * trained)


def capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return memory_limit()


def _built(build: Callable[[], nn.Module]) -> nn.Module:
    try:
        with torch.device("meta"):
            return build()
    except (NotImplementedError, RuntimeError):  # Its code needs real values, to copy or to read.
        return build()


@contextmanager
def explained_exhaustion(run: str) -> Iterator[None]:
    """Turn a failed allocation, which the estimate can't foresee for activations, into a line."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (exhausted or "can't allocate memory" in str(error)):
            raise
        raise ClbenchError(
            f"{run} ran out of memory. Use a smaller batch, network or data set."
        ) from None
