from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from clbench import Batch, Classification, Phase, Refused, Run, Step, Strategy, Task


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
            return replace(Batch.join(*batches).at(ids.argsort(stable=True).argsort()), tasks=ids)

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
            yield replace(
                usual, steps=steps, shuffled=False, source=mixed, objective=loss, static=one_loss
            )
