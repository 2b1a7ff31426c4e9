from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from clbench import Penalty, Phase, Run, Strategy, Term, Trace, option, state


@dataclass
class Travel(Strategy):
    """Hold each weight by how far past tasks moved it."""

    c: float = option(0.1, "The penalty's strength.", ge=0, grid=(0.001, 0.01, 0.1, 1, 10))
    importance: dict[str, Tensor] = state(dict)

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        yield Penalty(self.importance, self.c)

    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        for name in trace.stabilised:
            self.importance[name] = self.importance.get(name, 0) + trace.displacement[name].abs()
