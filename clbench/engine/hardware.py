"""What the engine does differently on a CPU and on a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from clbench.engine import plain
from clbench.engine.recorder import Kernel

Graph = Callable[[Callable[[], Any], Sequence[torch.Generator]], Callable[[], Any]]
"""Captures a function that draws from some generators, and returns its replay."""


@dataclass(frozen=True)
class Hardware:
    update: Kernel
    dropout: Kernel
    block_values: int
    """About how many input values a block of batches holds."""
    graph: Graph | None = None

    @property
    def kernel_failure(self) -> str | None:
        return next((k.failure for k in (self.update, self.dropout) if k.failure), None)


@cache
def hardware_of(device_type: str) -> Hardware:
    if device_type == "cpu":
        from clbench.engine.cpu import dropout, update

        return Hardware(Kernel(update.update, plain.UPDATED), Kernel(dropout.drop), 2**22)
    from clbench.engine.cuda.graph import captured
    from clbench.engine.cuda.proven import proven_kernels

    return Hardware(*proven_kernels(), 2**24, captured)
