from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from clbench import Classification, Model, Phase, Refused, Run, Strategy, Trace, option, state


@dataclass
class Buffered(Strategy):
    """What `replay` and `agem` share: a few stored examples of each class of each past task."""

    per_class: int = option(100, "Examples stored for each class of each task.", ge=0)
    batch_size: int = option(0, "Stored examples used per step; 0 means the scenario's.", ge=0)
    stored: dict[str, Tensor] = state(dict)

    def setup(self, run: Run) -> None:
        if any(task.rewarded for task in run.tasks):
            raise Refused("stored experience is off-policy, and the learner is on-policy")
        if not all(isinstance(task, Classification) for task in run.tasks):
            raise Refused("it stores examples by class, so it needs classification tasks")

    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        task = phase.task
        assert isinstance(task, Classification)
        if not self.per_class or (self.stored and task.index in self.stored["task"]):
            return
        order = torch.randperm(
            len(task.train), generator=run.generator("buffer"), device=run.device
        )
        labels = task.train.labels[order]
        chosen = torch.cat([order[labels == label][: self.per_class] for label in labels.unique()])
        batch = task.take(task.train, chosen)
        new = {"x": batch.x, "y": batch.y, "task": torch.full_like(batch.y, task.index)}
        for key, part in new.items():
            self.stored[key] = torch.cat([self.stored[key], part]) if key in self.stored else part

    def stored_loss(self, model: Model, phase: Phase, generator: torch.Generator) -> Tensor:
        """The loss on a draw from the buffer, each example under its own task's gate and head."""
        size = (self.batch_size or phase.batch_size,)
        drawn = torch.randint(
            len(self.stored["y"]), size, generator=generator, device=generator.device
        )
        x, y, tasks = (self.stored[key].index_select(0, drawn) for key in ("x", "y", "task"))
        return functional.cross_entropy(model(x, tasks, phase.name), y)
