"""What a protocol can ask for once its tasks are stored examples: epochs, and the usual recipe."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor

from clbench.core.augmentation import CropFlip, EachExample
from clbench.core.classification import Classification
from clbench.core.optimizers import SGD, Optimizer
from clbench.core.phase import Phase
from clbench.core.scenario import Scenario
from clbench.core.settings import option
from clbench.core.task import Task
from clbench.errors import ClbenchError
from clbench.limits import LARGEST_COUNT

Augment = Literal["none", "crop", "flip", "crop-flip"] | Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class ClassificationScenario(Scenario):
    """A scenario whose tasks are all `Classification`s.

    `epochs` takes the place of the scenario's own `steps`. Any other `steps` is an upper limit.
    """

    steps: int = option(1000, "Training steps per task; under epochs, a limit on them.", ge=0)
    epochs: int = option(
        0, "Shuffled passes over each task; 0 draws batches with replacement.", ge=0, neutral=0
    )
    momentum: float = option(0.0, "SGD's momentum.", ge=0, lt=1, neutral=0.0)
    weight_decay: float = option(
        0.0, "Adds this times each weight to its gradient.", ge=0, neutral=0.0
    )
    schedule: Literal["constant", "cosine", "stepped"] = option(
        "constant", "How the learning rate falls within each task.", neutral="constant"
    )
    milestones: tuple[float, ...] = option(
        (0.5, 0.75),
        "Where a stepped rate falls: shares of a task or, from 1, epochs.",
        neutral=(0.5, 0.75),
    )
    rate_factor: float = option(0.1, "Multiplies the rate at each milestone.", gt=0, neutral=0.1)
    augment: Augment = option(
        "none", "crop, flip or crop-flip; from Python, a transform of one input.", neutral="none"
    )
    curve_seen: bool = option(
        False,
        "Score all the classes seen so far at each point of curve_every.",
        protocol=False,
        neutral=False,
    )

    method_settings = (*Scenario.method_settings, "milestones", "rate_factor")
    has_images: ClassVar[bool] = True
    """False if the inputs only have the shape of images, as permuted pixels and features do."""

    def __post_init__(self) -> None:
        if not self.steps and not self.epochs:
            raise ClbenchError("Give steps or epochs: with both at 0, nothing would train.")
        if self.curve_seen and not self.curve_every:
            raise ClbenchError("curve_seen needs the steps between its points: set curve_every.")
        if self.momentum and self.optimizer != "sgd":
            raise ClbenchError(
                f"momentum is SGD's. Give --set optimizer=sgd, not {self.optimizer}."
            )
        if not all(0 < milestone < max(self.epochs, 1) for milestone in self.milestones):
            raise ClbenchError(
                f"milestones={list(self.milestones)} must be shares of a task between 0 and 1, "
                f"or numbers below epochs={self.epochs}."
            )
        if self.augment in ("crop", "flip", "crop-flip") and not self.has_images:
            raise ClbenchError(
                f"augment={self.augment} needs images, not permuted pixels or features."
            )

    def build_optimizer(self) -> Optimizer:
        usual = super().build_optimizer()
        return replace(usual, momentum=self.momentum) if isinstance(usual, SGD) else usual

    def phase(self, task: Task) -> Phase:
        assert isinstance(task, Classification)
        steps = self.steps_for(len(task.train))
        return replace(
            super().phase(task),
            steps=steps,
            shuffled=bool(self.epochs),
            augment=self._augmentation(task),
            schedule=self._schedule(),
            weight_decay=self.weight_decay,
        )

    def steps_for(self, examples: int) -> int:
        """Return how many steps a task with so many training examples takes."""
        if not self.epochs:
            return self.steps
        limit = self.steps if self.steps not in (0, type(self).steps) else math.inf
        steps = min(self.epochs * -(-examples // self.batch_size), limit)
        if steps > LARGEST_COUNT:
            raise ClbenchError(f"epochs={self.epochs} gives more than {LARGEST_COUNT:,} steps.")
        return int(steps)

    def _schedule(self) -> Callable[[float], float] | None:
        if self.schedule == "stepped":
            shares = [own if own < 1 else own / self.epochs for own in self.milestones]
            return partial(_stepped, shares, self.rate_factor)
        return _cosine if self.schedule == "cosine" else None

    def _augmentation(
        self, task: Classification
    ) -> Callable[[Tensor, torch.Generator], Tensor] | None:
        if callable(self.augment):
            return EachExample(self.augment)
        if self.augment == "none":
            return None
        blank = task.transform(torch.zeros_like(task.train.x[:1]))
        return CropFlip(blank, crop="crop" in self.augment, flip="flip" in self.augment)


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _stepped(milestones: list[float], factor: float, progress: float) -> float:
    return factor ** sum(progress >= milestone for milestone in milestones)
