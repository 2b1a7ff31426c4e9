"""Two things that the code of Masse et al. does and their paper doesn't mention.

With this folder on the Python path, add either to a strategy: `ewc+masse_code:Clipped`. The paper's
own scenarios already fix the biases.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from torch import Tensor

from clbench import Adam, Phase, Refused, Run, Strategy, Task


@dataclass
class FixedBiases(Strategy):
    """Keep the output biases at zero."""

    def setup(self, run: Run) -> None:
        run.model.get_parameter("network.layers.output.bias").requires_grad_(False)


@dataclass(frozen=True)
class ClippedAdam(Adam):
    elementwise = False

    def change(self, parameter: Tensor, gradient: Tensor, moments: list[Tensor], t: int) -> Tensor:
        change = super().change(parameter, gradient, moments, t)
        return change.div_(change.norm().clamp(min=1))


@dataclass
class Clipped(Strategy):
    """Clip each tensor's update to norm 1."""

    def phases(self, run: Run, task: Task) -> Iterator[Phase]:
        phase = run.scenario.phase(task)
        if not isinstance(phase.optimizer, Adam):
            raise Refused("it clips only Adam")
        yield replace(phase, optimizer=ClippedAdam(**asdict(phase.optimizer)))
