from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from clbench import Penalty, Phase, Run, Strategy, Term, Trace, fisher, option, state


@dataclass
class FisherBased(Strategy):
    """What the forms of EWC share: how one task's Fisher is estimated."""

    examples: int = option(8192, "Training examples behind each Fisher.", ge=1)
    labels: Literal["sampled", "exact", "projected"] = option(
        "sampled", "How to average over labels."
    )
    dropout: bool = option(True, "Leave dropout on while estimating the Fisher.")
    importance: dict[str, Tensor] = state(dict)

    def estimate(self, run: Run, phase: Phase, trace: Trace) -> dict[str, Tensor]:
        return fisher(
            run,
            phase.task,
            examples=self.examples,
            labels=self.labels,
            dropout=self.dropout,
            names=trace.stabilised,
        )


@dataclass
class EWC(FisherBased):
    """Elastic weight consolidation, with summed Fishers and one anchor: the last task's end.

    Kirkpatrick et al. 2017, as in Masse et al. 2018: equations 7, 8 and 11.
    """

    c: float = option(
        10.0,
        "The penalty's strength.",
        ge=0,
        grid=(0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 100, 200, 500, 1000),
    )

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        yield Penalty(self.importance, self.c)  # (7)

    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        for name, gained in self.estimate(run, phase, trace).items():  # (8)
            self.importance[name] = self.importance.get(name, 0) + gained  # (11)
