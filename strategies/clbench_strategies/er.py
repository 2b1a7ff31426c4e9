from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from clbench import Drawn, Step
from clbench_strategies.rehearsal import Rehearsal


@dataclass
class ER(Rehearsal):
    """Experience replay from a reservoir: one mean loss over the new and the replayed examples.

    Chaudhry et al. 2019, as Buzzega et al. 2020 ran it. For n new and r replayed examples:

        loss = (n CE(new) + r CE(replayed)) / (n + r)
    """

    def loss(self, step: Step, draw: Callable[[], Drawn]) -> Tensor:
        drawn = draw()
        (outputs,) = step.outputs_with(drawn)
        replayed = drawn.mean(functional.cross_entropy, outputs, drawn.y)
        n, r = len(step.batch.y), drawn.count()
        return (replayed - self.own_loss(step)) * r / (n + r)  # The step has CE(new) already.

    def own_loss(self, step: Step) -> Tensor:
        return step.loss.value
