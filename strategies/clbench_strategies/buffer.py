from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from clbench import Buffer, Classification, Model, Phase, Run, Strategy, Trace, option


@dataclass
class Buffered(Strategy):
    """What `replay` and `agem` share: a few stored examples of each class of each past task."""

    per_class: int = option(100, "Examples stored for each class of each task.", ge=0)
    buffer: int = option(
        0, "Instead of per_class: a total, which the classes share equally.", ge=0, neutral=0
    )
    batch_size: int = option(0, "Stored examples used per step; 0 means the scenario's.", ge=0)

    def setup(self, run: Run) -> None:
        self.memory = Buffer(run, self.buffer or None)

    def has_examples(self) -> bool:
        if inputs := vars(self).pop("stored", None):  # As a checkpoint of format 1 holds them.
            self.memory.stored = inputs
        return bool(self.memory.stored)

    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        task, most = cast(Classification, phase.task), self.buffer or self.per_class
        if not most or (self.has_examples() and task.index in self.memory.stored["task"]):
            return
        order = torch.randperm(
            len(task.train), generator=run.generator("buffer"), device=run.device
        )
        labels = task.train.labels[order]
        chosen = [order[labels == label][:most] for label in labels.unique()]
        self.memory.balance(task, torch.cat(chosen))

    def stored_loss(self, model: Model, phase: Phase, generator: torch.Generator) -> Tensor:
        """The loss on a draw from the buffer, each example under its own task's gate and head."""
        size, device = (self.batch_size or phase.batch_size,), generator.device
        places = torch.randint(len(self.memory), size, generator=generator, device=device)
        drawn = self.memory.take(places)
        x = phase.augment(drawn.x, generator) if phase.augment else drawn.x
        return functional.cross_entropy(model(x, drawn.tasks, phase.name), drawn.y)
