"""The run in progress, as a strategy's hooks see it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import nn

from clbench.core.model import Model, inference
from clbench.core.scenario import Scenario
from clbench.core.streams import Streams
from clbench.core.task import Task
from clbench.core.view import View, view_of


@dataclass
class Run:
    """The first argument of every hook."""

    scenario: Scenario
    tasks: Sequence[Task]
    """The whole stream's tasks, whatever `--tasks` says. Count them, but don't read ahead."""
    order: Sequence[int]
    streams: Streams
    fast: bool
    """False under `--engine reference`."""
    rehearsal: bool = False
    """True in the throwaway try of the first task that precedes a run. Slow hooks may do less."""
    visit: int = 0
    """How many visits are finished; so also the position of the current one in `order`."""
    layers: Callable[[nn.Module], AbstractContextManager[object]] = nullcontext
    """Gives a module the engine's kernels for a while."""
    combined: bool = False
    """Whether the run has more than one strategy."""
    model: Model = field(init=False)

    @property
    def device(self) -> torch.device:
        return self.streams.device

    @property
    def past_tasks(self) -> list[Task]:
        """The tasks of finished visits, each once, without the current task."""
        current = self.order[self.visit : self.visit + 1]
        finished = dict.fromkeys(self.order[: self.visit])
        return [self.tasks[index] for index in finished if index not in current]

    def generator(self, purpose: str) -> torch.Generator:
        """Return a new generator on the device, for this purpose and this visit."""
        return self.streams.on_device(purpose, self.visit)

    def batch_generator(self, phase: int = 0) -> torch.Generator:
        """Return the stream that the engine draws a phase's batches from, at its start."""
        return self.generator(f"batches/{phase}")

    def build_network(self) -> nn.Module:
        """Return a fresh copy of the scenario's network, with new random weights."""
        return self.scenario.build_network(self.tasks)

    def view(self, task: Task) -> View:
        """Return the smallest model that computes `task`'s outputs, for passes that only read."""
        return view_of(self.model, task.index, compact=self.fast)

    @contextmanager
    def evaluating(self, model: nn.Module) -> Iterator[None]:
        """Within this, `model` runs without dropout or gradients, on the engine's fast layers."""
        with torch.no_grad(), inference(model), self.layers(model):
            yield
