import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from clbench import ExtraLoss, Phase, Run, Step, Strategy, Term, option
from clbench_strategies.distillation import distillation


@dataclass
class LwF(Strategy):
    """Learning without forgetting: on new inputs, keep answering past tasks as before.

    Li and Hoiem 2017. Each past task adds a distillation loss, under its own head and gate. The
    teacher is the model as the task begins, so nothing is stored between tasks.
    """

    strength: float = option(1.0, "Lambda.", ge=0, grid=(0.05, 0.1, 0.2, 0.3, 0.5, 1, 2))
    temperature: float = option(2.0, "Softens both distributions.", gt=0)

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        past = [task.index for task in run.past_tasks]
        if not past or not self.strength:
            return
        teacher = copy.deepcopy(run.model).eval()

        def loss(step: Step) -> Tensor:
            with torch.no_grad():
                targets = map(phase.task.logits, teacher.under_each(step.batch.x, past))
            outputs = map(phase.task.logits, step.model.under_each(step.batch.x, past))
            pairs = zip(outputs, targets, strict=True)
            losses = [distillation(*pair, self.temperature) for pair in pairs]
            scale = len(step.batch.x) if phase.task.summed else 1
            return self.strength * scale * torch.stack(losses).sum()

        yield ExtraLoss(loss, static=True)
