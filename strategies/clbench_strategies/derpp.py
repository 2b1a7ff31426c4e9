from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from clbench import Drawn, Step, option
from clbench_strategies.der import DER, drift, outputs_for


@dataclass
class DERpp(DER):
    """DER++: `der`, and the labels of a second, independent draw.

    Buzzega et al. 2020, equation 6:

        loss = CE(new) + alpha x mean((f(x') - z')^2) + beta x CE(f(x''), y'')
    """

    beta: float = option(0.5, "The weight of the labels.", ge=0, grid=(0.2, 0.5, 1))

    def loss(self, step: Step, draw: Callable[[], Drawn]) -> Tensor:
        first, second = draw(), draw()
        for_logits, for_labels = outputs_for(step, first, second)
        labels = second.mean(functional.cross_entropy, for_labels, second.y)
        return self.alpha * drift(step, for_logits, first) + self.beta * labels
