"""Classification tasks, as views of a data set that they all share."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from clbench.core.task import Batch, Loss, Predict, Task

_SCORED_AT_ONCE = 500
_INPUT_VALUES_ON_A_GPU = 2**23
_VALIDATION_SPLIT_SEED = _SCORING_ORDER_SEED = 0


@dataclass(frozen=True, eq=False)
class Examples:
    """Some `rows` of the shared tensor `x`, with a label for each of those rows."""

    x: Tensor
    labels: Tensor
    rows: Tensor

    @classmethod
    def of(cls, x: Tensor, labels: Tensor) -> "Examples":
        """Return all the rows of `x`."""
        return cls(x, labels.long(), torch.arange(len(x), device=labels.device))

    def __len__(self) -> int:
        return len(self.rows)

    def to(self, device: torch.device) -> "Examples":
        return Examples(self.x.to(device), self.labels.to(device), self.rows.to(device))

    def subset(self, chosen: Tensor) -> "Examples":
        """Return the examples at some positions, or where a mask is true. `x` isn't copied."""
        return Examples(self.x, self.labels[chosen], self.rows[chosen])

    def of_classes(self, classes: list[int], first_label: int = 0) -> "Examples":
        """Return the examples of some classes, labelled in that order from `first_label`."""
        ascending, position = self.labels.new_tensor(classes).sort()
        chosen = self.subset(torch.isin(self.labels, ascending))
        labels = position[torch.searchsorted(ascending, chosen.labels)] + first_label
        return Examples(self.x, labels, chosen.rows)

    def hold_out(self, share: float) -> tuple["Examples", "Examples"]:
        """Split off a share of each class. It is the same part under every seed."""
        generator = torch.Generator().manual_seed(_VALIDATION_SPLIT_SEED)
        order = torch.randperm(len(self), generator=generator).to(self.labels.device)
        held = torch.zeros_like(self.labels, dtype=torch.bool)
        shuffled = self.labels[order]
        for label in self.labels.unique():
            members = order[shuffled == label]
            held[members[: min(max(1, round(share * len(members))), len(members) - 1)]] = True
        return self.subset(~held), self.subset(held)


@dataclass(eq=False)
class Classification(Task):
    """Cross-entropy on batches of the `train` examples; accuracy on all the `scored` examples."""

    name: str
    train: Examples
    scored: Examples
    """The test examples, or the validation ones under `score_on=validation`."""
    transform: Callable[[Tensor], Tensor] = Tensor.float
    """Turns stored rows, which may be bytes, into network inputs on the run's device.

    It treats each row by itself, as it may get the rows of many batches at once.
    """
    head: range | None = None
    static: bool = False
    classes: Mapping[int, str] = field(default_factory=dict, kw_only=True)
    """The name of each label's class, for `run.json`."""

    def take(self, examples: Examples, positions: Tensor) -> Batch:
        """Return the batch at some positions of `train` or `scored`."""
        stored = examples.x.index_select(0, examples.rows[positions].to(examples.x.device))
        return Batch(self.transform(stored), examples.labels[positions])

    def batches(self, examples: Examples, size: int = _SCORED_AT_ONCE) -> Iterator[Batch]:
        """Go once through `train` or `scored`, in order."""
        for positions in torch.arange(len(examples), device=examples.rows.device).split(size):
            yield self.take(examples, positions)

    def draw(self, size: int, generator: torch.Generator) -> Tensor:
        """Return random positions in `train`."""
        return torch.randint(len(self.train), (size,), generator=generator, device=generator.device)

    def sample(self, size: int, generator: torch.Generator, predict: Predict) -> Batch:
        return self.take(self.train, self.draw(size, generator))

    def loss(self, outputs: Tensor, batch: Batch) -> Loss:
        return Loss(functional.cross_entropy(outputs, batch.y))

    def score(self, predict: Predict, generator: torch.Generator) -> dict[str, float]:
        return {"accuracy": float(self._accuracy(predict))}

    def score_on_device(
        self, predict: Predict, generator: torch.Generator
    ) -> Mapping[str, Tensor | float]:
        if type(self).score is not Classification.score:
            return self.score(predict, generator)
        return {"accuracy": self._accuracy(predict)}

    def scored_batches(self) -> Iterator[Batch]:
        """Go once through `scored`, shuffled and in batches of nearly equal size.

        A network may use a batch's statistics, to which a sorted test set would leak its labels.
        """
        examples = self.scored
        parts = -(-len(examples) // _scored_at_once(examples))
        for positions in _shuffled(len(examples), examples.rows.device).tensor_split(parts):
            yield self.take(examples, positions)

    def score_classes(self, predict: Predict) -> dict[str, float]:
        """Return the accuracy on each of the named `classes` that has scored examples."""
        pairs = [(batch.y, predict(batch.x).argmax(-1)) for batch in self.scored_batches()]
        labels, predicted = (torch.cat(column).cpu() for column in zip(*pairs, strict=True))
        sizes, right = labels.bincount(), labels.bincount((predicted == labels).double())
        present = [label for label in sizes.nonzero()[:, 0].tolist() if label in self.classes]
        return {self.classes[label]: float(right[label] / sizes[label]) for label in present}

    def _accuracy(self, predict: Predict) -> Tensor:
        right = [predict(batch.x).argmax(-1) == batch.y for batch in self.scored_batches()]
        return torch.cat(right).sum(dtype=torch.float64) / len(self.scored)


def _scored_at_once(examples: Examples) -> int:
    if examples.rows.is_cpu:
        return _SCORED_AT_ONCE
    return max(_SCORED_AT_ONCE, _INPUT_VALUES_ON_A_GPU // examples.x.shape[1:].numel())


@lru_cache(maxsize=256)
def _shuffled(size: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(_SCORING_ORDER_SEED)
    return torch.randperm(size, generator=generator).to(device)
