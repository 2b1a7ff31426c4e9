from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from clbench import Mask, Model, Phase, Refused, Run, Strategy, Task, Term, Trace, option
from clbench_strategies.weight_masks import BitTables, hold_statistics, own_head, packed, trainable


@dataclass
class PackNet(Strategy):
    """Train the free weights, keep the largest, retrain those, and freeze them for good.

    Mallya and Lazebnik 2018. A task uses only its own and earlier tasks' weights, so it forgets
    nothing. The first task takes all biases and normalisation, and each task its own head.
    The weights that stay free return to their initial values.
    """

    keep: float = option(
        0.0, "The share of free weights that a task keeps; 0 shares them out equally.", ge=0, le=1
    )
    retraining: float = option(
        1 / 3, "The share of a task's steps that come after the pruning.", ge=0, lt=1
    )

    needs_task_ids = True

    def setup(self, run: Run) -> None:
        if list(run.order) != list(range(len(run.tasks))):
            raise Refused("a task's weights are frozen, so it can't learn from a second visit")
        self.owners = Owners(run.model, len(run.tasks))
        run.model.attach("packnet", self.owners)

    def phases(self, run: Run, task: Task) -> Iterator[Phase]:
        usual = run.scenario.phase(task)
        later = int(self.retraining * usual.steps)
        start = {name: weight.detach().clone() for name, weight in trainable(run.model).items()}
        self.owners.learning = task.index
        yield replace(usual, steps=usual.steps - later)
        if later:
            yield replace(usual, steps=later, name="retrain")
        self.owners.learning = None
        # Left at zero, the last free weights would be those of units that can never turn on.
        for name, weight in trainable(run.model).items():
            weight.data.copy_(
                weight.data.where(self.owners.up_to(name, task.index) == 1, start[name])
            )
        hold_statistics(run.model)

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        owners, task = self.owners, phase.task.index
        last = task if phase.name == "retrain" else owners.nobody
        yield Mask({n: owners.up_to(n, last) - owners.up_to(n, task - 1) for n in owners.shapes})

    @torch.no_grad()
    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        if phase.name == "retrain":
            return
        task, head = phase.task.index, own_head(run.model, phase.task)
        share = self.keep or 1 / (len(run.tasks) - task)
        for name in self.owners.shapes:
            weight, free = run.model.get_parameter(name), self.owners.up_to(name, task - 1) == 0
            kept = free & head.get(name, True)
            if weight.ndim > 1 and name not in head:
                sizes = weight.abs().where(free, -1).flatten()
                largest = sizes.topk(round(share * int(free.sum())), sorted=False).indices
                kept = torch.zeros_like(sizes, dtype=torch.bool).index_fill(0, largest, True)
                kept = kept.view(weight.shape)
                weight.masked_fill_(free & ~kept, 0)
            self.owners.give(name, kept, task)


class Owners(BitTables):
    """Each weight's task, as a binary number: row k holds bit k. All ones means that it is free."""

    static = True

    def __init__(self, model: Model, tasks: int) -> None:
        super().__init__(model, list(trainable(model)), tasks.bit_length(), 255)
        self.nobody = 2 ** tasks.bit_length() - 1
        self.learning: int | None = None

    def give(self, name: str, free: Tensor, task: int) -> None:
        others = ~packed(free)
        for bit, row in enumerate(self.table(name)):
            if not task >> bit & 1:
                row &= others

    def up_to(self, name: str, task: int) -> Tensor:
        """Return 1 for each weight of this task or an earlier one, and 0 for the others."""
        later = torch.full_like(self.table(name)[0], 255 if task < 0 else 0)
        for bit, row in enumerate(self.table(name)) if task >= 0 else ():
            later = row & later if task >> bit & 1 else row | later
        return self.unpacked(name, ~later)

    def weight_factors(self, task: int) -> dict[str, Tensor]:
        if task == self.learning:  # It may use every weight: those that it pruned are zero.
            return {}
        return {name: self.up_to(name, task) for name in self.shapes}
