"""A task: how to sample a batch, its loss, and its score."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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
    tasks: Tensor | None = field(default=None, kw_only=True)
    """In a batch that mixes tasks, each example's."""

    def at(self, chosen: Tensor) -> "Batch":
        """Return the examples at some positions, or where a mask is true."""
        return mapped(self, lambda rows: rows[chosen])

    def join(self, *others: "Batch") -> "Batch":
        """Return these examples, followed by the others'."""
        return joined([self, *others])


@dataclass
class Loss:
    """A batch's mean loss and, under reinforcement, the mean reward that it earned."""

    value: Tensor
    reward: Tensor | None = None


def tensors_of(record: Batch | Loss) -> dict[str, Tensor]:
    """Return the fields that hold tensors, a subclass's too."""
    return {name: value for name, value in vars(record).items() if isinstance(value, Tensor)}


def filled[Record: (Batch, Loss)](record: Record, tensors: Mapping[str, Tensor]) -> Record:
    """Return a copy in which some fields hold other tensors."""
    other = object.__new__(type(record))
    vars(other).update(vars(record), **tensors)
    return other


def mapped[Record: (Batch, Loss)](record: Record, function: Callable[[Tensor], Tensor]) -> Record:
    return filled(record, {name: function(tensor) for name, tensor in tensors_of(record).items()})


def joined[Record: (Batch, Loss)](records: Sequence[Record]) -> Record:
    """Concatenate each field along its first axis."""
    names = tensors_of(records[0])
    return filled(records[0], {n: torch.cat([vars(r)[n] for r in records]) for n in names})


class Task(ABC):
    """One problem in a stream. The harness sets `index`, its position among the tasks."""

    name: str
    index: int = 0
    head: range | None = None
    """The network outputs that this task uses, if not all of them."""
    open_outputs: int | None = None
    """From this task on, only so many of the network's outputs compete, if not all of them."""
    frames_per_step: int | None = None
    """For a game, the frames behind one training batch. Reports draw scores against them."""
    static: bool = False
    """Whether `sample` and `loss` always do the same work on the device, drawing only from the
    generator that they are given. Capture and stacking need it."""
    summed: ClassVar[bool] = False
    """Whether `loss` sums over the batch. A strategy's own losses should then have that scale."""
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

    def score_on_device(
        self, predict: Predict, generator: torch.Generator
    ) -> Mapping[str, Tensor | float]:
        """Like `score`, but measures may stay tensors, so that a GPU needn't be waited for."""
        return self.score(predict, generator)

    def logits(self, outputs: Tensor) -> Tensor:
        """Return the outputs that define a distribution, on the last axis: all but a critic's."""
        return outputs
