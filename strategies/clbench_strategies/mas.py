from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from clbench import (
    Batch,
    Penalty,
    Phase,
    Run,
    Strategy,
    Term,
    Trace,
    gradient_moment,
    option,
    state,
)


@dataclass
class MAS(Strategy):
    """Memory aware synapses: hold each weight by how strongly the outputs respond to it.

    Aljundi et al. 2018. A task's importance is the mean over examples of |d ||outputs||^2 / d w|,
    and the tasks' importances are summed.
    """

    c: float = option(1.0, "The penalty's strength.", ge=0, grid=(1e-4, 1e-3, 0.01, 0.1, 1, 10))
    examples: int = option(8192, "Training examples behind each importance.", ge=1)
    importance: dict[str, Tensor] = state(dict)

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        yield Penalty(self.importance, self.c)

    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        def squared_norm(outputs: Tensor, batch: Batch) -> Tensor:
            return phase.task.logits(outputs).square().flatten(1).sum(1)

        sensitivity = gradient_moment(
            run, phase.task, squared_norm, power=1, examples=self.examples, names=trace.stabilised
        )
        for name, gained in sensitivity.items():
            self.importance[name] = self.importance.get(name, 0) + gained
