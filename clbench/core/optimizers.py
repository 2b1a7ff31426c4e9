"""Optimisers as plain values: the rule for one tensor, with its state kept by the engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Optimizer(ABC):
    """Turns a gradient into a change of the parameter."""

    learning_rate: float

    initial: ClassVar[float] = 0.0
    """The value at which its moments start."""
    elementwise: ClassVar[bool] = False
    """True if each element moves by its own gradients alone, and not at all while they are zero."""

    @property
    def moments(self) -> int:
        """How many running averages it keeps for each parameter."""
        return 0

    @abstractmethod
    def change(self, parameter: Tensor, gradient: Tensor, moments: list[Tensor], t: int) -> Tensor:
        """Return what step `t`, counted from 1, adds to the parameter. Update `moments`."""


class Constants(NamedTuple):
    """One step's numbers in the rule that SGD, Adam and RMSProp share. For a gradient g:

    m = keep_m m + take_m g
    v = keep_v v + take_v g^2
    change = -size m / (sqrt(v + inner) + outer)

    An optimiser without m has g in its place, and one without v doesn't divide.
    """

    size: float
    keep_m: float = 0.0
    take_m: float = 0.0
    keep_v: float = 0.0
    take_v: float = 0.0
    inner: float = 0.0
    outer: float = 0.0


def descend(g: Tensor, m: Tensor | None, v: Tensor | None, constants: Sequence[Any]) -> Tensor:
    """Apply that rule, whose constants may be tensors, and return the change."""
    size, keep_m, take_m, keep_v, take_v, inner, outer = constants
    direction = g if m is None else m.mul_(keep_m).add_(take_m * g)
    if v is not None:
        v.mul_(keep_v).addcmul_(take_v * g, g)
        direction = direction / (v + inner).sqrt_().add_(outer)
    return -size * direction


@dataclass(frozen=True)
class Descent(Optimizer):
    """An optimiser that is only a choice of `Constants`, so that the engine can fuse it."""

    elementwise = True

    @abstractmethod
    def constants(self, t: int) -> Constants: ...

    @abstractmethod
    def keeps(self) -> tuple[bool, bool]:
        """Return whether it has m, and whether it has v."""

    @property
    def moments(self) -> int:
        return sum(self.keeps())

    def m_and_v(self, moments: Sequence[Any]) -> tuple[Any, Any]:
        has_m, has_v = self.keeps()
        return moments[0] if has_m else None, moments[-1] if has_v else None

    def change(self, parameter: Tensor, gradient: Tensor, moments: list[Tensor], t: int) -> Tensor:
        return descend(gradient, *self.m_and_v(moments), self.constants(t))


@dataclass(frozen=True)
class SGD(Descent):
    """Gradient descent, with momentum in PyTorch's form."""

    momentum: float = 0.0

    def keeps(self) -> tuple[bool, bool]:
        return bool(self.momentum), False

    def constants(self, t: int) -> Constants:
        return Constants(self.learning_rate, self.momentum, 1.0)


@dataclass(frozen=True)
class Adam(Descent):
    """Kingma and Ba 2015, or with `frozen_clock` the form behind Masse et al.'s numbers."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    frozen_clock: bool = False
    """Apply the first step's bias correction, 0.3162, at every step, and leave epsilon raw."""

    def keeps(self) -> tuple[bool, bool]:
        return True, True

    def constants(self, t: int) -> Constants:
        t = 1 if self.frozen_clock else t
        root = math.sqrt(1 - self.beta2**t)
        size = self.learning_rate * root / (1 - self.beta1**t)
        outer = self.epsilon if self.frozen_clock else self.epsilon * root
        return Constants(size, self.beta1, 1 - self.beta1, self.beta2, 1 - self.beta2, 0.0, outer)


@dataclass(frozen=True)
class RMSProp(Descent):
    """RMSProp in TensorFlow's form, with epsilon inside the root and a mean square from one."""

    decay: float = 0.99
    epsilon: float = 1e-10
    annealed_over: float = math.inf
    """The learning rate falls linearly, to reach zero after this many steps."""

    initial = 1.0

    def keeps(self) -> tuple[bool, bool]:
        return False, True

    def constants(self, t: int) -> Constants:
        size = self.learning_rate * max(0, 1 - (t - 1) / self.annealed_over)
        return Constants(size, keep_v=self.decay, take_v=1 - self.decay, inner=self.epsilon)
