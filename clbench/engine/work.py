"""A phase, with all that the engine needs to train it."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from clbench.core.model import Model
from clbench.core.phase import Phase, Step, Trace
from clbench.core.streams import Streams
from clbench.core.terms import Term
from clbench.core.view import View
from clbench.engine.cpu.update import FusedUpdate
from clbench.engine.plan import Plan
from clbench.engine.update import OptimizerState, Update

T = TypeVar("T")


class Shelf(Protocol):
    """Keeps the state of a phase that is under way."""

    every: int

    def get(self) -> dict[str, Tensor] | None: ...

    def put(self, state: dict[str, Tensor]) -> None: ...


@dataclass
class Work:
    model: Model
    phase: Phase
    terms: Sequence[Term]
    plan: Plan
    state: OptimizerState
    batches: torch.Generator
    streams: Streams
    purpose: tuple[str, int]
    """The name and the visit of the stream for dropout."""
    after_step: Callable[[Step], None]
    shelf: Shelf | None = None
    waited: float = 0.0
    """The seconds, set by the driver, that other runs took while this phase was pending."""


Course = Generator[Work, Trace, T]
"""Code that yields each phase to be trained, so that several runs can be trained together."""


def update_for(view: View, work: Work) -> Update:
    kind = FusedUpdate if work.plan.fused_update else Update
    if work.plan.fused_update and work.streams.device.type == "cuda":
        from clbench.engine.cuda.update import TritonUpdate  # Triton comes only with CUDA builds.

        kind = TritonUpdate
    return kind(view, work.phase, work.terms, work.state)
