"""A user's plugin for 0.4.1, whose checkpoints name classes of the core."""

import copy
from dataclasses import dataclass

import clbench


@dataclass
class Taught(clbench.Strategy):
    weight: float = 0.5
    batches: list = clbench.state(list)
    teacher: clbench.Model | None = clbench.state(lambda: None)

    def terms(self, run, phase):
        if self.teacher:
            x = self.batches[-1].x
            yield clbench.ExtraLoss(
                lambda step: self.weight * (step.model(x, 0) - self.teacher(x, 0)).square().mean()
            )

    def consolidate(self, run, phase, trace):
        self.teacher = copy.deepcopy(run.model).eval().requires_grad_(False)
        self.network = copy.deepcopy(run.model.network)
        self.optimizer = phase.optimizer
        self.batches.append(phase.task.sample(4, run.generator("kept"), None))
