"""What a strategy can add to a phase. The engine looks at the kind of term, never at its author.

`Penalty`, `Mask` and `PathIntegral` are data, which the engine can compact and fuse. `ExtraLoss`,
`Edit` and `Periodic` are any PyTorch code, and run on the whole model.

Code within a step may be declared `static`: at every step of the phase, it does the same tensor
operations with the same Python numbers. So it changes tensors only in place, reads no tensor's
value into Python, and counts nothing itself. The engine then records it once, with all the tensors
and generators that it uses, and replays that, alone or in a stack.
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
class Mask:
    """Multiplies each step's change of some parameters. Zero holds a weight exactly still."""

    factors: Mapping[str, Tensor]


@dataclass(frozen=True)
class PathIntegral:
    """Asks for an integral along the parameters' path, which `consolidate` finds in its trace."""

    of: Literal["gradient", "reward"] = "gradient"


@dataclass(frozen=True)
class ExtraLoss:
    """Adds `loss(step)` to the loss, and multiplies the task's own by `task_weight`."""

    loss: Callable[[Step], Tensor]
    task_weight: float = 1.0
    static: bool = False
    shares_pass: bool = False
    """Call it before the task's loss, so that `step.outputs_with` needs only one forward pass."""


@dataclass(frozen=True)
class Edit:
    """Runs code at up to three points of each step."""

    before: Callable[[Step], None] | None = None
    """Before the forward pass."""
    gradients: Callable[[Step], None] | None = None
    """Before the update, to change `step.gradients` or each `.grad`. They include the penalties."""
    after: Callable[[Step], None] | None = None
    """After the update, with autograd off."""
    static: bool = False


@dataclass(frozen=True)
class Periodic:
    """Runs any code between steps: after every so many, and after the last. It keeps the capture.

    It may read `step.index` and `step.recent`, set `step.rate`, and change whatever static code
    uses, since the step is then recorded again. Returning true ends the phase.
    """

    every: int
    action: Callable[[Step], bool | None]


Term = Penalty | Mask | PathIntegral | ExtraLoss | Edit | Periodic
