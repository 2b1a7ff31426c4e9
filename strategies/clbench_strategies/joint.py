from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import ceil
from typing import cast

import torch
from torch import Tensor

from clbench import Batch, Classification, Examples, Phase, Refused, Run, Step, Strategy, Task


class Joint(Strategy):
    """A bound: train once on all tasks mixed, with the whole stream's budget.

    All of it happens at the first task, so every row of the matrix is the same model.
    """

    sees_all_tasks = True

    def setup(self, run: Run) -> None:
        if any(task.rewarded for task in run.tasks):
            raise Refused("it mixes labelled examples, and these tasks give only rewards")

    def phases(self, run: Run, task: Task) -> Iterator[Phase]:
        def mixed(size: int, generator: torch.Generator) -> Batch:
            ids = torch.randint(len(run.tasks), (size,), generator=generator, device=run.device)
            sizes = zip(run.tasks, ids.bincount().tolist(), strict=False)
            batches = [
                t.sample(n, generator, partial(run.model, task=t.index)) for t, n in sizes if n
            ]
            return _interleaved(batches, ids)

        def loss(step: Step) -> Tensor:
            batch, outputs = step.batch, step.outputs
            if one_loss:
                return task.loss(outputs, batch).value
            shares = [(t, torch.as_tensor(batch.tasks == t.index)) for t in run.tasks]
            losses = [t.loss(outputs[m], batch.at(m)).value * m.sum() for t, m in shares if m.any()]
            return torch.stack(losses).sum() / len(outputs)

        if run.visit == 0:
            one_loss = all(type(t).loss is Classification.loss for t in run.tasks)
            usual = run.scenario.phase(task)
            steps = sum(run.scenario.phase(run.tasks[index]).steps for index in run.order)
            if usual.shuffled:
                everything = Mixture(cast(list[Classification], run.tasks))
                epochs = getattr(run.scenario, "epochs", steps) * len(run.order) // len(run.tasks)
                steps = min(steps, epochs * ceil(len(everything.train) / usual.batch_size))
                usual = replace(usual, task=everything)
            source = None if usual.shuffled else mixed
            yield replace(usual, steps=steps, source=source, objective=loss, static=one_loss)


class Mixture(Classification):
    """The training examples of several tasks, for epochs over them all. It scores as the first."""

    def __init__(self, tasks: Sequence[Classification]) -> None:
        vars(self).update(vars(tasks[0]))
        self.tasks = tasks
        labels = torch.cat([task.train.labels for task in tasks])
        places = [torch.arange(len(task.train), device=labels.device) for task in tasks]
        self.owners = torch.cat([torch.full_like(own, index) for index, own in enumerate(places)])
        self.train = Examples(tasks[0].train.x, labels, torch.cat(places))

    def take(self, examples: Examples, positions: Tensor) -> Batch:
        if examples is not self.train:
            return self.tasks[0].take(examples, positions)
        ids, places = self.owners[positions], examples.rows[positions]
        present = [self.tasks[index] for index in ids.unique().tolist()]
        return _interleaved([t.take(t.train, places[ids == t.index]) for t in present], ids)


def _interleaved(batches: Sequence[Batch], ids: Tensor) -> Batch:
    """Merge a batch of each task, in ascending order, into one whose tasks are `ids`."""
    return replace(Batch.join(*batches).at(ids.argsort(stable=True).argsort()), tasks=ids)
