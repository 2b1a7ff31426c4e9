from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from clbench import ExtraLoss, Phase, Run, Step, Term
from clbench_strategies.buffer import Buffered


@dataclass
class Replay(Buffered):
    """Experience replay: train on stored examples of past tasks too.

    As in van de Ven et al. 2022, task t weights its own loss by 1/t and the replayed by 1 - 1/t.
    """

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        if self.has_examples():
            own, generator = 1 / (len(run.past_tasks) + 1), run.generator("replay")

            def loss(step: Step) -> Tensor:
                return (1 - own) * self.stored_loss(step.model, phase, generator)

            yield ExtraLoss(loss, task_weight=own, static=phase.augments_statically)
