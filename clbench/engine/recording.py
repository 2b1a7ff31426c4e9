"""A step as a list of tensor operations on numbered slots, which `recorder` makes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clbench.engine.memory_layout import addresses

State = Tensor | torch.Generator


class Slot:
    """Stands for a tensor or a generator among an operation's arguments."""

    def __init__(self, number: int) -> None:
        self.number = number


slot = cache(Slot)
"""There is one object for each number, so that recordings compare quickly."""


class Operation(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[tuple[int, int, Any], ...]
    """For each new tensor: its place among the results, its slot, and its shape and strides."""


@dataclass
class Recording:
    """The first slots hold the step's inputs, which are new at each step."""

    operations: list[Operation] = field(default_factory=list)
    state: dict[int, State] = field(default_factory=dict)
    """By slot, all that was there before the step: weights, buffers, a teacher, generators."""
    written: set[int] = field(default_factory=set)
    """The slots of `state` that a step changes."""
    outputs: list[int] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)
    """Their shapes, strides and types."""
    obstacle: str | None = None
    """Why it can't be replayed, if it can't."""

    def form(self) -> object:
        """Equal for recordings that are the same work, on whichever tensors."""
        layouts = [place_of(part)[1:] for part in self.state.values() if isinstance(part, Tensor)]
        return self.inputs, layouts, self.outputs, self.operations

    def difference(self, other: "Recording") -> str | None:
        """Say how the recording of another step differs, if it does."""
        for ours, theirs in zip(self.operations, other.operations, strict=False):
            if ours.function == theirs.function and ours != theirs:
                return f"a number or a shape in {name_of(ours.function)} changes from step to step"
            if ours != theirs:
                break
        if self.form() != other.form():
            return "the step's operations change from step to step"
        if list(map(place_of, self.state.values())) != list(map(place_of, other.state.values())):
            return "the step replaces a tensor, instead of changing it in place"
        return None

    def overlaps(self) -> bool:
        """Return whether memory that the step writes is known by two slots, so can't be copied."""
        spans = {n: addresses(part) for n, part in self.state.items() if isinstance(part, Tensor)}
        return any(
            n != other and span.start < spans[n].stop and spans[n].start < span.stop
            for n in self.written & spans.keys()
            for other, span in spans.items()
        )


def flattened(values: Any) -> Iterator[Any]:
    if isinstance(values, tuple | list):
        for value in values:
            yield from flattened(value)
    else:
        yield values


def place_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, torch.Generator):
        return (value._cdata,)  # type: ignore[attr-defined]
    return value.data_ptr(), value.shape, value.stride(), value.dtype


def name_of(function: Any) -> str:
    return str(function.__name__).partition(".")[0]
