"""Which examples each step of a phase trains on. They are prepared a block of steps at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from clbench.core.classification import Classification
from clbench.core.phase import Phase
from clbench.core.streams import Streams
from clbench.core.task import Batch, mapped
from clbench.errors import ClbenchError


@dataclass
class Block:
    """The batches of consecutive steps. Each tensor has the steps on its first axis."""

    steps: range
    batch: Batch | None = None
    """None if the task samples within each step."""
    positions: Tensor | None = None
    short: bool = False
    """Whether it is the smaller batch that ends an epoch."""


def stored_task(phase: Phase) -> Classification | None:
    """Return the phase's task, if its batches are just positions among stored examples."""
    task, kind = phase.task, type(phase.task)
    if isinstance(task, Classification) and not phase.source:
        stock = all(getattr(kind, n) is getattr(Classification, n) for n in ("sample", "draw"))
        return task if stock else None
    return None


def blocks(
    phase: Phase, streams: Streams, purpose: tuple[str, int], length: int, done: int = 0
) -> Iterator[Block]:
    """Yield blocks of up to `length` steps, from the one that holds step `done`."""
    task, (name, visit), first = stored_task(phase), purpose, 0
    if not task and (phase.shuffled or (phase.augment and not phase.source)):
        raise ClbenchError(f"{phase.task.name} draws its own batches: no epochs or augmentation.")
    drawn = _positions(task, phase, streams.on_device(*purpose), length) if task else None
    while first < phase.steps:
        positions = next(drawn)[: phase.steps - first] if drawn else None
        last = min(first + (length if positions is None else len(positions)), phase.steps)
        block, first = Block(range(first, last), positions=positions), last
        if last <= done:
            continue
        if phase.source or phase.augment:
            generator = streams.on_device(f"{name}/from step {block.steps.start}", visit)
        if task and positions is not None:
            block.batch = task.take(task.train, positions.flatten())
            block.short = positions.shape[1] < min(phase.batch_size, len(task.train))
        elif phase.source:
            block.batch = phase.source(len(block.steps) * phase.batch_size, generator)
        if block.batch:
            if phase.augment:
                block.batch.x = phase.augment(block.batch.x, generator)
            block.batch = _by_step(block.batch, len(block.steps))
        yield block


def _by_step(batch: Batch, steps: int) -> Batch:
    return mapped(batch, lambda rows: rows.unflatten(0, (steps, -1)))


def _positions(
    task: Classification, phase: Phase, generator: torch.Generator, length: int
) -> Iterator[Tensor]:
    """Yield (steps, batch) positions without end: with replacement, or epoch by epoch."""
    size, examples = phase.batch_size, len(task.train)
    while True:
        if not phase.shuffled:
            yield task.draw(length * size, generator).view(length, size)
            continue
        order = torch.randperm(examples, generator=generator, device=generator.device)
        size = min(size, examples)
        whole = examples // size * size
        yield from order[:whole].view(-1, size).split(length)
        if whole < examples:
            yield order[None, whole:]
