"""Optimisers as plain values: the rule for one tensor, with its state kept by the engine."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor


@dataclass(frozen=True)
class Optimizer(ABC):
    """Turns a gradient into a change of the parameter."""

    learning_rate: float

    moments: ClassVar[int] = 0
    """How many running averages it keeps for each parameter."""
    initial: ClassVar[float] = 0.0
    """The value at which they start."""
    elementwise: ClassVar[bool] = False
    """True if each element moves by its own gradients alone, and not at all while they are zero."""

    @abstractmethod
    def change(self, parameter: Tensor, gradient: Tensor, moments: list[Tensor], t: int) -> Tensor:
        """Return what step `t`, counted from 1, adds to the parameter. Update `moments`."""


@dataclass(frozen=True)
class SGD(Optimizer):
    """Plain gradient descent."""

    elementwise = True

    def change(self, parameter: Tensor, gradient: Tensor, moments: list[Tensor], t: int) -> Tensor:
        return -self.learning_rate * gradient


@dataclass(frozen=True)
class Adam(Optimizer):
    """Kingma and Ba 2015, or with `frozen_clock` the form behind Masse et al.'s numbers."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    frozen_clock: bool = False
    """Apply the first step's bias correction, 0.3162, at every step, and leave epsilon raw."""

    moments = 2
    elementwise = True

    def constants(self, t: int) -> tuple[float, float]:
        """Return (a, e) such that step `t` adds -a m / (sqrt(v) + e), with m and v uncorrected."""
        t = 1 if self.frozen_clock else t
        root = math.sqrt(1 - self.beta2**t)
        epsilon = self.epsilon if self.frozen_clock else self.epsilon * root
        return self.learning_rate * root / (1 - self.beta1**t), epsilon

    def change(self, parameter: Tensor, gradient: Tensor, moments: list[Tensor], t: int) -> Tensor:
        m, v = moments
        m.lerp_(gradient, 1 - self.beta1)
        v.mul_(self.beta2).addcmul_(gradient, gradient, value=1 - self.beta2)
        size, epsilon = self.constants(t)
        return (m / v.sqrt().add_(epsilon)).mul_(-size)


@dataclass(frozen=True)
class RMSProp(Optimizer):
    """RMSProp in TensorFlow's form, with epsilon inside the root and a mean square from one."""

    decay: float = 0.99
    epsilon: float = 1e-10
    annealed_over: float = math.inf
    """The learning rate falls linearly, to reach zero after this many steps."""

    moments = 1
    initial = 1.0
    elementwise = True

    def change(self, parameter: Tensor, gradient: Tensor, moments: list[Tensor], t: int) -> Tensor:
        (square,) = moments
        square.mul_(self.decay).addcmul_(gradient, gradient, value=1 - self.decay)
        rate = self.learning_rate * max(0, 1 - (t - 1) / self.annealed_over)
        return (square + self.epsilon).rsqrt_().mul_(gradient).mul_(-rate)
