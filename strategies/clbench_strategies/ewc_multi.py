from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from clbench import Penalty, Phase, Run, Term, Trace, option, state
from clbench_strategies.ewc import FisherBased


@dataclass
class EWCMulti(FisherBased):
    """Elastic weight consolidation with one anchor per task: strength/2 x sum F (w - anchor)^2.

    Kirkpatrick et al. 2017. Up to a constant, the tasks' quadratics are one quadratic, with weight
    sum(F) and anchor sum(F anchor) / sum(F). So its memory doesn't grow.
    """

    strength: float = option(100.0, "Lambda.", ge=0, grid=(1, 10, 100, 1e3, 1e4, 1e5, 1e6))
    anchor: dict[str, Tensor] = state(dict)

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        yield Penalty(self.importance, self.strength / 2, self.anchor, implicit=True)

    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        for name, gained in self.estimate(run, phase, trace).items():
            optimum = run.model.get_parameter(name).detach()
            self.importance[name] = total = self.importance.get(name, 0) + gained
            share = torch.where(total > 0, gained / total, 1)
            self.anchor[name] = self.anchor.get(name, optimum).lerp(optimum, share)
