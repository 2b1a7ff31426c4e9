"""A phase, with all that the engine needs to train it."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from torch import Tensor

from clbench.core.model import Model
from clbench.core.phase import Phase, Step, Trace
from clbench.core.streams import Streams
from clbench.core.terms import Term
from clbench.engine.capture import Capture
from clbench.engine.hardware import Hardware
from clbench.engine.plan import Choice, Plan
from clbench.engine.update import OptimizerState


class PhaseCheckpoint(Protocol):
    """Keeps the state of a phase that is under way."""

    every: int

    def get(self) -> dict[str, Tensor] | None: ...

    def put(self, state: dict[str, Tensor]) -> None: ...


class Observer:
    """Is told how a phase goes. It must not change anything."""

    pause_every = 0
    """After every so many steps, `stepped` is called with the model up to date."""

    def planned(self, phase: Phase, plan: Plan) -> None:
        """Called before the phase, and again if the engine takes a simpler path after all."""

    def stepped(self, step: Step) -> None:
        """Called with the last of each block of steps, whose losses are in `step.recent`."""


@dataclass
class Engine:
    """What the engine keeps for a run, from one phase to the next."""

    hardware: Hardware
    fast: bool
    """False for the reference engine."""
    stack: bool
    """Whether other runs train beside this one."""
    setbacks: dict[str, Choice] = field(default_factory=dict)
    """The choices of a plan that failed in this run, and aren't tried again."""
    captures: list[Capture] = field(default_factory=list)


@dataclass
class Work:
    model: Model
    phase: Phase
    terms: Sequence[Term]
    plan: Plan
    engine: Engine
    state: OptimizerState
    streams: Streams
    visit: int
    number: int
    """The phase's position within the visit."""
    observer: Observer
    checkpoint: PhaseCheckpoint | None = None
    waited: float = 0.0
    """The seconds, set by the driver, that other runs took while this phase was pending."""

    def fall_back(self, reason: str, *choices: str) -> None:
        """Give up some of the plan's choices, for the rest of the run."""
        lost = {name: Choice(False, reason) for name in choices if getattr(self.plan, name)}
        if lost:
            self.engine.setbacks |= lost
            self.plan = replace(self.plan, **lost)
            self.observer.planned(self.phase, self.plan)


type Coroutine[T] = Generator[Work, Trace, T]
"""Code that yields each phase to be trained, so that several runs can be trained together."""
