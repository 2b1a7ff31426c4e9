from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from clbench import Phase, Refused, Run, Step, Strategy, Task


class Joint(Strategy):
    """A bound: train once on all tasks mixed, with the whole stream's budget.

    All of it happens at the first task, so every row of the matrix is the same model.
    """

    sees_all_tasks = True

    def setup(self, run: Run) -> None:
        if any(task.rewarded for task in run.tasks):
            raise Refused("it mixes labelled examples, and these tasks give only rewards")

    def phases(self, run: Run, task: Task) -> Iterator[Phase]:
        def mixed_loss(step: Step) -> Tensor:
            drawn = torch.randint(len(run.tasks), (step.phase.batch_size,)).bincount().tolist()
            sizes = {run.tasks[index]: size for index, size in enumerate(drawn) if size}
            batches = [t.sample(size, step.generator, step.predict) for t, size in sizes.items()]
            ids = torch.cat([torch.full((size,), t.index) for t, size in sizes.items()])
            outputs = step.model(torch.cat([batch.x for batch in batches]), ids.to(run.device))
            parts = zip(sizes, outputs.split(list(sizes.values())), batches, strict=True)
            losses = [t.loss(own, batch).value * len(own) for t, own, batch in parts]
            return torch.stack(losses).sum() / len(outputs)

        if run.visit == 0:
            usual = run.scenario.phase(task)
            yield replace(usual, steps=usual.steps * len(run.order), objective=mixed_loss)
