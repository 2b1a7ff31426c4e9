"""Copy what a fast path would change, and compare its result with the reference's."""

from typing import Any

import torch
from torch import Tensor

from clbench.engine.memory_layout import memory, repeated
from clbench.engine.recording import State

# Of the distance that a tensor moved. Adam magnifies the rounding of a gradient that is near zero.
_TOLERANCE = 0.05


def copy_state(target: Any, source: State) -> None:
    if isinstance(source, Tensor):
        memory(target).copy_(memory(source))
    else:
        target.set_state(source.get_state())


def clone(part: State) -> State:
    room = repeated(part) if isinstance(part, Tensor) else torch.Generator(part.device)
    copy_state(room, part)
    return room


def agrees(found: Any, expected: State, start: Any = 0, tolerance: float = _TOLERANCE) -> bool:
    """Compare two results that both began at `start`. A reference that diverged says nothing."""
    if isinstance(expected, torch.Generator):
        return torch.equal(found.get_state(), expected.get_state())
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    rounding = 16 * torch.finfo(expected.dtype).eps * expected.norm()
    allowed = tolerance * (expected - start).norm() + rounding
    return bool(((found - expected).norm() <= allowed) | ~allowed.isfinite())


def failure(error: Exception) -> str:
    """Return a line on why a fast path isn't used."""
    lines = str(error).strip().splitlines()
    return f"it failed on this device: {lines[0] if lines else type(error).__name__}"
