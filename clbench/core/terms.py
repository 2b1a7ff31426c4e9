"""What a strategy can add to a phase. The engine looks at the kind of term, never at its author.

`Penalty` and `PathIntegral` are data, which the engine can compact and fuse. `ExtraLoss` and
`Edit` are any PyTorch code, and run on the whole model.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from clbench.core.phase import Step


@dataclass(frozen=True)
class Penalty:
    """Adds scale x sum(weights x (parameter - anchor)^2) to the loss, in closed form."""

    weights: Mapping[str, Tensor]
    scale: float = 1.0
    anchor: Mapping[str, Tensor] | None = None
    """By default, the parameters at the start of the phase."""
    implicit: bool = False
    """Under SGD, take the penalty's gradient at the step's end, which is stable at any strength."""


@dataclass(frozen=True)
class PathIntegral:
    """Asks for an integral along the parameters' path, which `consolidate` finds in its trace."""

    of: Literal["gradient", "reward"] = "gradient"


@dataclass(frozen=True)
class ExtraLoss:
    """Adds `loss(step)` to the loss, and multiplies the task's own by `task_weight`."""

    loss: Callable[[Step], Tensor]
    task_weight: float = 1.0


@dataclass(frozen=True)
class Edit:
    """Runs code at up to three points of each step."""

    before: Callable[[Step], None] | None = None
    """Before the forward pass."""
    gradients: Callable[[Step], None] | None = None
    """Before the update, to change `step.gradients`, which include the penalties."""
    after: Callable[[Step], None] | None = None
    """After the update, with autograd off."""


Term = Penalty | PathIntegral | ExtraLoss | Edit
