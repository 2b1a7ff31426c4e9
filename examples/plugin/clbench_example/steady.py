from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from clbench import ExtraLoss, Phase, Run, Step, Strategy, Term, option


@dataclass
class Steady(Strategy):
    """Keep most weights where they were, with an L1 loss on their change."""

    strength: float = option(0.001, "The loss's weight.", ge=0, grid=(1e-4, 1e-3, 1e-2))

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        start = {name: p.detach().clone() for name, p in run.model.stabilised().items()}

        def loss(step: Step) -> Tensor:
            changes = ((step.model.get_parameter(n) - w).abs().sum() for n, w in start.items())
            return self.strength * sum(changes, step.outputs.new_zeros(()))

        if run.past_tasks:
            yield ExtraLoss(loss)
