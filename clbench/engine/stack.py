"""Turn one run's recorded step into the step of many, along a new first axis of every tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from clbench.engine.memory_layout import has_layout, span
from clbench.engine.recorder import Kernel, record
from clbench.engine.recording import Operation, Recording, flattened
from clbench.engine.replay import replay_of
from clbench.engine.stacked_operations import STACKED


class Generators:
    """One generator for each run, so that each draws what it would draw alone."""

    def __init__(self, each: Sequence[torch.Generator]) -> None:
        self.each = each


def stacked(
    recording: Recording, state: Mapping[int, Any], inputs: Sequence[Tensor], runs: int
) -> Recording:
    """Return the recording of that step on stacked `state`, which this takes two steps on."""
    operations = [own._replace(function=_Stacked(own, runs)) for own in recording.operations]
    step = replay_of(replace(recording, operations=operations), state)
    step(inputs)  # Each operation finds out whether `vmap` can do it.
    return record(lambda: step(inputs), inputs)


class _Stacked:
    """One operation for all runs. Each run's results lie in memory as a lone run's do."""

    def __init__(self, operation: Operation, runs: int) -> None:
        self.function, self.results, self.runs = operation.function, operation.results, runs
        self.is_view = getattr(self.function, "is_view", False)
        self.vectorises = self.is_view or _has_batching_rule(self.function)

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        if isinstance(self.function, Kernel):
            found = self._new(self.function(*tree_map_only(Tensor, _without_gaps, args)))
        elif (form := STACKED.get(self.function)) and (own := form(*args, **kwargs)) is not None:
            found = self._new(own)
        elif not self.vectorises and torch.Tag.pointwise in self.function.tags and not self.results:
            found = self._new(self.function(*(_aligned(arg, args[0]) for arg in args), **kwargs))
        else:
            found = self._for_all(*tree_flatten((args, kwargs)))
        returned: list[Any] = [None] * (self.results[-1][0] + 1 if self.results else 0)
        for (place, _, (shape, strides)), result in zip(self.results, found, strict=True):
            returned[place] = result if self.is_view else _laid_out(result, shape, strides)
        return returned

    def _new(self, returned: Any) -> list[Tensor]:
        everything = list(flattened(returned))
        return [everything[place] for place, _, _ in self.results]

    def _for_all(self, operands: list[Any], structure: Any) -> list[Tensor]:
        places = [i for i, part in enumerate(operands) if isinstance(part, Tensor | Generators)]

        def for_one(*own: Any) -> list[Tensor]:
            given = dict(enumerate(operands)) | dict(zip(places, own, strict=True))
            args, kwargs = tree_unflatten(given.values(), structure)
            return self._new(self.function(*args, **kwargs))

        parts = [operands[place] for place in places]
        if not parts:
            return [torch.stack([result] * self.runs) for result in for_one()]
        if self.vectorises and all(isinstance(part, Tensor) for part in parts):
            try:
                return list(torch.vmap(for_one)(*parts))
            except RuntimeError:
                if self.is_view:
                    raise
                self.vectorises = False
        rows = [part.each if isinstance(part, Generators) else part.unbind() for part in parts]
        each = [for_one(*own) for own in zip(*rows, strict=True)]
        return [torch.stack(results) for results in zip(*each, strict=True)]


def _laid_out(stack: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Return it with the runs one after another in memory, each with these strides."""
    layout = torch.Size((len(stack), *shape)), (span(shape, strides), *strides)
    return stack if has_layout(stack, *layout) else stack.new_empty_strided(*layout).copy_(stack)


def _without_gaps(stack: Tensor) -> Tensor:
    return _laid_out(stack, stack.shape[1:], stack.stride()[1:])


def _has_batching_rule(function: Any) -> bool:
    """Without one, `vmap` would loop over the runs too, and warn."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return not isinstance(function, Kernel) and has_kernel(function.name(), "FuncTorchBatched")


def _aligned(operand: Any, target: Tensor) -> Any:
    """Let an operand of an element-wise operation in place broadcast within its own run."""
    if not isinstance(operand, Tensor):
        return operand
    return operand[:, *[None] * (target.ndim - operand.ndim)]
