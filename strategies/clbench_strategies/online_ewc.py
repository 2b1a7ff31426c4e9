from collections.abc import Iterator
from dataclasses import dataclass

import torch

from clbench import Penalty, Phase, Run, Term, Trace, option
from clbench_strategies.ewc import FisherBased


@dataclass
class OnlineEWC(FisherBased):
    """Online EWC: strength/2 x gamma F (w - latest optimum)^2, with a decaying sum of Fishers.

    Schwarz et al. 2018. After each task F becomes gamma F plus that task's Fisher, scaled to a
    mean of one so that every task counts alike.
    """

    strength: float = option(0.1, "Lambda.", ge=0, grid=(0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1))
    gamma: float = option(
        0.95, "What is left of F after a task.", ge=0, le=1, grid=(0.9, 0.95, 0.99)
    )

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        yield Penalty(self.importance, self.strength / 2 * self.gamma, implicit=True)

    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        if not (fisher := self.estimate(run, phase, trace)):
            return
        total = torch.stack([part.sum() for part in fisher.values()]).sum()
        mean = total / sum(part.numel() for part in fisher.values())
        for name, part in fisher.items():
            normalised = part / mean if mean > 0 else part
            self.importance[name] = self.gamma * self.importance.get(name, 0) + normalised
