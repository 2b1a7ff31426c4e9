from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from clbench import PathIntegral, Penalty, Phase, Run, Strategy, Term, Trace, option, state


@dataclass
class SI(Strategy):
    """Synaptic intelligence: hold each weight by how much it lowered past losses.

    Zenke et al. 2017, as in Masse et al. 2018: equations 7 and 9 to 11, or under reinforcement
    12 to 14.
    """

    c: float = option(
        0.1,
        "The penalty's strength.",
        ge=0,
        grid=(0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2),
    )
    damping: float = option(0.01, "Zeta, which bounds the importance.", gt=0, grid=(0.001, 0.01))
    importance: dict[str, Tensor] = state(dict)

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        yield Penalty(self.importance, self.c)  # (7)
        yield PathIntegral("reward" if phase.task.rewarded else "gradient")  # (9), or (12) and (13)

    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        for name in trace.stabilised:
            if phase.task.rewarded:
                scale = trace.reward_magnitude[name] + self.damping
                gained = (trace.reward_integral[name] / scale).abs()  # (14)
            else:
                scale = trace.displacement[name] ** 2 + self.damping
                gained = (trace.gradient_integral[name] / scale).clamp(min=0)  # (10)
            self.importance[name] = self.importance.get(name, 0) + gained  # (11)
