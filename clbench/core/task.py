"""A task: how to sample a batch, its loss, and its score."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

Predict = Callable[[Tensor], Tensor]
"""The model as one task sees it: inputs to that task's outputs."""


@dataclass
class Batch:
    """Inputs and targets, with examples on the first axis."""

    x: Tensor
    y: Tensor
    mask: Tensor | None = None
    """For sequences, the (examples, time) steps that count."""


@dataclass
class Loss:
    """A batch's mean loss and, under reinforcement, the mean reward that it earned."""

    value: Tensor
    reward: Tensor | None = None


class Task(ABC):
    """One problem in a stream. The harness sets `index`, its position among the tasks."""

    name: str
    index: int = 0
    head: range | None = None
    """The network outputs that this task uses, if not all of them."""
    frames_per_step: int | None = None
    """For a game, the frames behind one training batch. Reports draw scores against them."""
    static: bool = False
    """Whether `sample` and `loss` always do the same work on the device, drawing only from the
    generator that they are given. CUDA graphs and stacking need it."""
    rewarded: ClassVar[bool] = False
    """Whether it learns on-policy from rewards, so that it has no labels to store or replay."""

    @abstractmethod
    def sample(self, size: int, generator: torch.Generator, predict: Predict) -> Batch:
        """Draw a training batch. Only a task whose inputs depend on actions calls `predict`."""

    @abstractmethod
    def loss(self, outputs: Tensor, batch: Batch) -> Loss:
        """Return the training loss. It may use PyTorch's global generator, which is seeded."""

    @abstractmethod
    def score(self, predict: Predict, generator: torch.Generator) -> dict[str, float]:
        """Return each measure on held-out data. The first one goes into `matrix.csv`."""

    def logits(self, outputs: Tensor) -> Tensor:
        """Return the outputs that define a distribution, on the last axis: all but a critic's."""
        return outputs
