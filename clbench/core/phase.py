"""A phase is one optimisation. Code that takes part in it sees one step at a time."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from clbench.core.model import Model
from clbench.core.optimizers import Optimizer
from clbench.core.task import Batch, Loss, Task


@dataclass(frozen=True)
class Phase:
    """Derive one from `run.scenario.phase(task)` with `dataclasses.replace`."""

    task: Task
    steps: int
    batch_size: int
    optimizer: Optimizer
    carry_optimizer: bool = False
    """Continue with the optimiser state of the last phase of this name, instead of a fresh one."""
    name: str = "train"
    """Tells a task's phases apart. The network sees it as `context.phase`."""
    parameters: Collection[str] | None = None
    """The names of the parameters that train, if not all of them. With none, only edits run."""
    objective: Callable[["Step"], Tensor] | None = None
    """A loss to minimise instead of the task's own."""
    until: Callable[["Step"], bool] | None = None
    """Asked after each step; true ends the phase early. It must not touch the model."""
    until_every: int | None = None
    """Ask `until` only after every so many steps, as for a `Periodic`, which keeps the capture."""
    static: bool = False
    """Whether `objective` is static, as a term can be."""
    shuffled: bool = False
    """Go through the examples in shuffled epochs, instead of drawing them with replacement.

    An epoch's last batch may be smaller.
    """
    source: Callable[[int, torch.Generator], Batch] | None = None
    """Draws so many independent examples, instead of the task. It may be any code."""
    augment: Callable[[Tensor, torch.Generator], Tensor] | None = None
    """Changes each of many inputs at random, by the generator's draws. It may be any code.

    If it is static, it can say so with an attribute `static`.
    """
    schedule: Callable[[float], float] | None = None
    """Gives the factor on the learning rate, from the share of the steps that are done."""
    weight_decay: float = 0.0
    """Adds this times each of the network's weights to its gradient, unless it is gated off."""

    @property
    def augments_statically(self) -> bool:
        """Whether static code may call `augment`, as a draw from a buffer does."""
        return getattr(self.augment, "static", self.augment is None)


@dataclass
class Step:
    """One training step. Its batch, outputs and loss are computed once, when first read."""

    model: Model
    phase: Phase
    index: int
    """Its position in the phase. Static code reads `number` instead."""
    generator: torch.Generator
    """The stream of the task's batches. Draw anything else from `run.generator`."""
    rate: float = 1.0
    """Scales the learning rate. An `Edit` or a `Periodic` may set it for the steps that follow."""
    gradients: dict[str, Tensor] = field(default_factory=dict)
    """Once computed, the gradient of everything that is minimised, by parameter name."""
    positions: Tensor | None = None
    """For a `Classification`, where the batch lies among the task's `train` examples."""
    recent: Loss | None = None
    """For a `Periodic`: the losses of the steps since its last call, along a first axis."""

    @cached_property
    def number(self) -> Tensor:
        """The index, as a tensor on the run's device."""
        return torch.full((), self.index, device=self.generator.device)

    def predict(self, x: Tensor) -> Tensor:
        return self.model(x, self.phase.task.index, self.phase.name)

    @cached_property
    def batch(self) -> Batch:
        return self.phase.task.sample(self.phase.batch_size, self.generator, self.predict)

    @cached_property
    def outputs(self) -> Tensor:
        if self.batch.tasks is not None:
            return self.model(self.batch.x, self.batch.tasks, self.phase.name)
        return self.predict(self.batch.x)

    def outputs_with(self, *others: Batch) -> list[Tensor]:
        """Return the outputs for other batches, each example as its own task.

        Unless `outputs` has been read, one pass computes it too, with joint batch statistics.
        """
        model, task, name = self.model, self.phase.task, self.phase.name
        if "outputs" in vars(self):
            return [model(other.x, self._tasks_of(other), name) for other in others]
        batches = [self.batch, *others]
        ids = torch.cat(list(map(self._tasks_of, batches))) if model.tells_tasks_apart else None
        outputs = model(torch.cat([b.x for b in batches]), task.index if ids is None else ids, name)
        own, *rest = outputs.split([len(batch.x) for batch in batches])
        self.outputs = own[..., : len(task.head)] if task.head and self.batch.tasks is None else own
        return rest

    def _tasks_of(self, batch: Batch) -> Tensor:
        if batch.tasks is not None:
            return batch.tasks
        return torch.full((len(batch.x),), self.phase.task.index, device=batch.x.device)

    @cached_property
    def loss(self) -> Loss:
        """The task's own loss, or the phase's objective, without any term."""
        if self.phase.objective:
            return Loss(self.phase.objective(self))
        return self.phase.task.loss(self.outputs, self.batch)


@dataclass
class Trace:
    """What a phase did, with a full-size tensor for each parameter that it trained."""

    steps: int
    stabilised: list[str]
    """The names of the trained parameters that a regulariser should protect."""
    displacement: dict[str, Tensor]
    """The parameter at the end, minus the parameter at the start."""
    gradient_integral: dict[str, Tensor]
    """With `PathIntegral("gradient")`: the sum over steps of -(task gradient x change)."""
    reward_integral: dict[str, Tensor]
    """With `PathIntegral("reward")`: the sum of change x the change in reward that followed."""
    reward_magnitude: dict[str, Tensor]
    """The same sum, of absolute values."""
