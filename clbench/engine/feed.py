"""All that differs from one step of a phase to the next, as tensors with a row for each step."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from clbench.core.classification import Classification
from clbench.core.phase import Step
from clbench.core.sampler import Block, blocks, stored_task
from clbench.core.task import filled, tensors_of
from clbench.engine.update import Update
from clbench.engine.work import Work

_LONGEST_BLOCK = 64
_BATCH = "batch "


@dataclass
class Inputs:
    steps: range
    tensors: dict[str, Tensor]
    block: Block

    def row(self, index: int) -> dict[str, Tensor]:
        return {name: rows[index - self.steps.start] for name, rows in self.tensors.items()}

    def give(self, step: Step, row: dict[str, Tensor]) -> None:
        step.number, step.positions = row["number"], row.get("positions")
        if batch := self.block.batch:
            step.batch = filled(batch, {name: row[_BATCH + name] for name in tensors_of(batch)})


class Feed:
    def __init__(self, work: Work, update: Update) -> None:
        self.work, self.update, phase = work, update, work.phase
        self.purpose = f"batches/{work.number}", work.visit
        self.dropout_seed = work.streams.number(f"dropout/{work.number}", work.visit) // 2 << 32
        task = stored_task(phase)
        # Code that samples for itself must not get the step's own batch again.
        suffix = "/more" if task else ""
        self.generator = work.streams.on_device(self.purpose[0] + suffix, work.visit)
        self.length = 1
        if phase.task.static:
            values = phase.batch_size
            if isinstance(phase.task, Classification):
                values *= phase.task.train.x.shape[1:].numel()
            self.length = min(max(work.engine.hardware.block_values // values, 1), _LONGEST_BLOCK)
        self.seek(0)

    def form(self) -> object:
        """Equal for phases whose blocks have the same steps and shapes."""
        task, phase = stored_task(self.work.phase), self.work.phase
        return self.length, len(task.train) if task and phase.shuffled else None

    def seek(self, done: int) -> None:
        self.blocks: Iterator[Block] = blocks(
            self.work.phase, self.work.streams, self.purpose, self.length, done
        )
        self.block = Block(range(0))

    def advance(self) -> None:
        self.block = next(self.blocks)

    def inputs(self, block: Block, steps: range, rate: float) -> Inputs:
        tensors = {_BATCH + k: v for k, v in tensors_of(block.batch).items()} if block.batch else {}
        if block.positions is not None:
            tensors["positions"] = block.positions
        if steps != block.steps:
            part = slice(steps.start - block.steps.start, steps.stop - block.steps.start)
            tensors = {name: rows[part] for name, rows in tensors.items()}
        tensors["number"] = torch.arange(steps.start, steps.stop, device=self.work.streams.device)
        tensors["key"] = tensors["number"] + self.dropout_seed
        if (constants := self.update.constants(steps, rate)) is not None:
            tensors["constants"] = constants
        return Inputs(steps, tensors, block)
