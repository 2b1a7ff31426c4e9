"""Stored examples, for any method that rehearses."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from clbench.core.classification import Classification, Examples
from clbench.core.phase import Phase, Step
from clbench.core.run import Run
from clbench.core.sampler import stored_task
from clbench.core.task import Batch
from clbench.errors import Refused
from clbench.limits import require_memory

Transform = Callable[[Tensor], Tensor]
_EXTRA = "stored "


@dataclass(frozen=True)
class Rearranged:
    """A task's transform in two stages, between which a buffer stores its examples."""

    rearrange: Transform
    """The task's own, such as a permutation. It leaves bytes as bytes."""
    prepare: Transform
    """What all tasks share, such as scaling."""

    def __call__(self, rows: Tensor) -> Tensor:
        return self.prepare(self.rearrange(rows))


@dataclass
class Drawn(Batch):
    """Examples from a buffer, with their tasks. `drawn["name"]` is what was stored with them."""

    def __getitem__(self, name: str) -> Tensor:
        return vars(self)[_EXTRA + name]

    def count(self) -> Tensor | int:
        """Return how many of them are real: all, or those that `mask` marks."""
        return len(self.y) if self.mask is None else self.mask.sum()

    def mean(self, loss: Callable[..., Tensor], outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean of one of PyTorch's loss functions, over the real examples."""
        if self.mask is None:
            return loss(outputs, targets)
        each = loss(outputs, targets, reduction="none").view(len(self.mask), -1).mean(1)
        return (each * self.mask).sum() / self.count()


class Buffer:
    """Up to `capacity` examples, kept by `offering` or by `balance`. Make it in `setup`.

    It keeps raw rows. Only if tasks differ in a transform that isn't `Rearranged` does it keep the
    network's inputs instead.
    """

    def __init__(self, run: Run, capacity: int | None) -> None:
        if any(task.rewarded for task in run.tasks):
            raise Refused("stored experience is off-policy, and the learner is on-policy")
        if not all(isinstance(task, Classification) for task in run.tasks):
            raise Refused("it stores examples with their classes, so it needs classification tasks")
        self.run, self.capacity = run, capacity
        self.stored: dict[str, Tensor] = {}
        """Empty at first. Then `x`, `y`, `task` and the extras, with a row for each place."""
        self.raw_for: int | None = None
        """A task whose transform prepares `x`, or None if `x` is prepared already."""
        self.counts: dict[str, Tensor] = {}
        """The number of a reservoir's `coming` example, and the `arrival` of that in each place."""

    def state_dict(self) -> dict[str, Any]:
        return {"stored": self.stored, "raw_for": self.raw_for, "counts": self.counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)

    def __len__(self) -> int:
        if self.counts:
            return min(int(self.counts["coming"]) - 1, self.capacity or 0)
        return len(self.stored.get("y", ()))

    def _is_full(self) -> bool:
        return len(self) == self.capacity

    def offering(self, phase: Phase, generator: torch.Generator) -> Callable[..., None]:
        """Return static code, `offer(step, **extras)`, that feeds a reservoir with its examples.

        Example n, counted from 1, takes the next free place. Once there is none, it draws one of n
        places, and is dropped unless that is below the capacity (Vitter 1985).
        """
        task, capacity, full = phase.task, self.capacity, self._is_full()
        if capacity is None or not stored_task(phase):
            raise Refused("a reservoir needs a capacity, and batches of one task's stored examples")
        assert isinstance(task, Classification)
        ramp = torch.arange(phase.batch_size, device=self.run.device)

        def offer(step: Step, **extras: Tensor) -> None:
            positions = cast(Tensor, step.positions)
            if not self.counts:
                self._allocate(self._rows(task, positions, extras, ramp[:1]), capacity)
            coming, arrival = self.counts["coming"], self.counts["arrival"]
            n = ramp[: len(positions)] + coming
            places = torch.randint(2**62, n.shape, generator=generator, device=n.device) % n
            places = (places if full else places.where(n > capacity, n - 1)).clamp_(max=capacity)
            # All that draw one place write the last of them, as parallel writes have no order.
            last = arrival.scatter_reduce_(0, places, n, "amax").index_select(0, places) - coming
            for name, rows in self._rows(task, positions, extras, last).items():
                _in_words(self.stored[name]).index_copy_(0, places, _in_words(rows.contiguous()))
            coming += len(positions)

        return offer

    def _allocate(self, example: Mapping[str, Tensor], capacity: int) -> None:
        """One more place takes what is dropped. Empty ones repeat an example, for batch norm."""
        places, device = capacity + 1, self.run.device
        size = places * sum(row.nbytes for row in example.values())
        require_memory(size, f"a buffer of {capacity:,}")
        self.stored = {name: row.repeat_interleave(places, 0) for name, row in example.items()}
        self.counts = {
            "coming": torch.ones((), dtype=torch.long, device=device),
            "arrival": torch.zeros(places, dtype=torch.long, device=device),
        }

    def balance(self, task: Classification, positions: Tensor, **extras: Tensor) -> None:
        """Add training examples, best first, and share the capacity among each task's classes.

        A class keeps its first examples. What a small class can't use goes to the others.
        """
        new = self._rows(task, positions, extras)
        rows = {k: torch.cat([self.stored[k], new[k]]) for k in new} if self.stored else new
        _, group = torch.stack([rows["task"], rows["y"]]).unique(dim=1, return_inverse=True)
        grouped, order = group.sort(stable=True)
        rank, first = torch.empty_like(order), torch.searchsorted(grouped, grouped)
        rank[order] = torch.arange(len(order), device=order.device) - first
        kept = rank.argsort(stable=True)[: self.capacity].sort().values
        self.stored = {name: part[kept] for name, part in rows.items()} if len(kept) else {}

    def _rows(
        self,
        task: Classification,
        positions: Tensor,
        extras: Mapping[str, Tensor],
        chosen: Tensor | None = None,
    ) -> dict[str, Tensor]:
        plain = type(task).take is Classification.take
        if not self.stored:
            self.raw_for = task.index if plain else None
        elif self.raw_for is not None and not (plain and self._prepare() == _stages(task).prepare):
            self.stored["x"], self.raw_for = self._prepare()(self.stored["x"]), None
        if chosen is not None:
            positions = positions.index_select(0, chosen)
            extras = {name: extra.index_select(0, chosen) for name, extra in extras.items()}
        if self.raw_for is not None:
            task = copy.copy(task)
            task.transform = _stages(task).rearrange
        batch = task.take(task.train, positions)
        tasks = torch.full_like(batch.y, task.index) if batch.tasks is None else batch.tasks
        own = {"x": batch.x.to(self.run.device), "y": batch.y, "task": tasks}
        return own | {name: extra.detach() for name, extra in extras.items()}

    def _prepare(self) -> Transform:
        return _unchanged if self.raw_for is None else _stages(self.run.tasks[self.raw_for]).prepare

    def drawing(self, phase: Phase, size: int, generator: torch.Generator) -> Callable[[], Drawn]:
        """Return code that draws different examples at random, and augments them as the phase does.

        It is static if `phase.augments_statically`. So that its shape never changes, a reservoir
        that wasn't full as the phase began gives a `mask`, which is false for empty places.
        """
        full = self._is_full()

        def draw() -> Drawn:
            places = len(self.stored["y"]) - bool(self.counts)
            keys = torch.rand(places, generator=generator, device=generator.device)
            if filling := self.counts and not full:
                keys += self.counts["arrival"][:places] > 0
            keys, chosen = keys.topk(min(size, places), sorted=False)
            drawn = self.take(chosen)
            drawn.mask = keys >= 1 if filling else None
            drawn.x = phase.augment(drawn.x, generator) if phase.augment else drawn.x
            return drawn

        return draw

    def take(self, places: Tensor) -> Drawn:
        """Return the examples in some places, as the network takes them."""
        rows = {name: part.index_select(0, places) for name, part in self.stored.items()}
        x, y, tasks = (rows.pop(name) for name in ("x", "y", "task"))
        drawn = Drawn(self._prepare()(x), y, tasks=tasks)
        vars(drawn).update({_EXTRA + name: extra for name, extra in rows.items()})
        return drawn

    def batches(self, size: int = 500) -> Iterator[Drawn]:
        """Go once through the stored examples, in order."""
        return map(self.take, torch.arange(len(self), device=self.run.device).split(size))

    def joined_to(self, task: Classification) -> Classification:
        """Return a copy of a task that trains on the stored examples too, under its own head."""
        if not self.stored:
            return task
        own = self._rows(task, torch.arange(len(task.train), device=self.run.device), {})
        x, y = (torch.cat([own[key], self.stored[key][: len(self)]]) for key in ("x", "y"))
        both = copy.copy(task)
        both.train, both.transform = Examples.of(x, y), self._prepare()
        return both


def _stages(task: Any) -> Rearranged:
    whole = task.transform
    return whole if isinstance(whole, Rearranged) else Rearranged(_unchanged, whole)


def _in_words(rows: Tensor) -> Tensor:
    """PyTorch scatters element by element, so let it take eight bytes for one where it can."""
    if rows.dtype != torch.uint8 or rows.shape[1:].numel() % 8:
        return rows
    return rows.view(len(rows), -1).view(torch.int64)


def _unchanged(rows: Tensor) -> Tensor:
    return rows
