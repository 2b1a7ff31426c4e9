from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

from clbench import IMPOSSIBLE_LOGIT, Drawn, Step, option
from clbench_strategies.rehearsal import Rehearsal


@dataclass
class DER(Rehearsal):
    """Dark experience replay: keep the outputs that stored examples had when they were stored.

    Buzzega et al. 2020, equation 5. With z the logits from before that step's update:

        loss = CE(new) + alpha x mean over examples and outputs of (f(x) - z)^2
    """

    alpha: float = option(0.5, "The weight of the logits.", ge=0, grid=(0.1, 0.2, 0.5, 1))

    def extras(self, step: Step) -> dict[str, Tensor]:
        widest = max(len(head or ()) for head in step.model.heads)
        if (missing := widest - step.outputs.shape[1]) > 0:
            return {"logits": functional.pad(step.outputs, (0, missing), value=IMPOSSIBLE_LOGIT)}
        return {"logits": step.outputs}

    def loss(self, step: Step, draw: Callable[[], Drawn]) -> Tensor:
        drawn = draw()
        return self.alpha * drift(step, outputs_for(step, drawn)[0], drawn)


def outputs_for(step: Step, *draws: Drawn) -> list[Tensor]:
    """Each draw has its own batch statistics, as in the paper. Without any, one pass serves."""
    if any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in step.model.modules()):
        step.outputs  # noqa: B018
    return step.outputs_with(*draws)


def drift(step: Step, outputs: Tensor, drawn: Drawn) -> Tensor:
    logits = drawn["logits"]
    if step.model.open_outputs:  # A class that was masked then has no logit to keep.
        logits = logits.where(logits > IMPOSSIBLE_LOGIT, outputs.detach())
    return drawn.mean(functional.mse_loss, outputs, logits)
