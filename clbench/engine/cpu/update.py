"""The penalty, the optimiser and the path integral in one pass over memory, on the CPU."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clbench.core.optimizers import Adam
from clbench.core.phase import Step
from clbench.engine.cpu.jit import Array, kernel
from clbench.engine.cpu.team import on_threads, share, threads_for
from clbench.engine.update import Update


class FusedUpdate(Update):
    """Gives the result of `Update` under Adam or SGD."""

    def apply(self, step: Step, task_gradients: dict[str, Tensor]) -> None:
        self.state.steps += 1
        if self.edits:
            self._penalise_and_edit(step)
        for name, storage in self.storage.items():
            # Code may have assigned to `parameter.data`, and the kernels know only the old memory.
            if (parameter := self.parameters[name]).data_ptr() != storage.data_ptr():
                parameter.data = storage.copy_(parameter.data)
        self.move(step, task_gradients)

    @cached_property
    def storage(self) -> dict[str, Tensor]:
        return {name: parameter.data for name, parameter in self.parameters.items()}

    def tensors(self, name: str) -> tuple[Tensor | None, ...]:
        # An edit must see the penalty, so then it is added before the kernel.
        stiffness, anchor = ({} if self.edits else self.springs).get(name, (None, None))
        m, v = self.state.moments[name] or (None, None)
        return self.parameters[name], m, v, stiffness, anchor, self.gradient_integral.get(name)

    def constants(self, t: int) -> list[float]:
        """The step's size, Adam's epsilon and decays, and whether SGD's penalty is implicit."""
        if not isinstance(adam := self.optimizer, Adam):
            return [self.optimizer.learning_rate, *[0.0] * 5, float(self.implicit)]
        return [*adam.constants(t), adam.beta1, 1 - adam.beta1, adam.beta2, 1 - adam.beta2, 0.0]

    @cached_property
    def arrays(self) -> dict[str, list[Any]]:
        return {
            n: [t if t is None else _memory(t) for t in self.tensors(n)] for n in self.parameters
        }

    def move(self, step: Step, task_gradients: dict[str, Tensor]) -> None:
        size, *rest = self.constants(self.state.steps)
        for name, parameter in self.parameters.items():
            gradient = own = _memory(laid_out_like(parameter, step.gradients[name]))
            if self.gradient_integral and task_gradients[name] is not step.gradients[name]:
                own = _memory(laid_out_like(parameter, task_gradients[name]))
            constants = np.array([size * step.rate, *rest], gradient.dtype)
            _update(threads_for(len(gradient)), (gradient, own, constants, *self.arrays[name]))


def _memory(tensor: Tensor) -> Array:
    return tensor.detach().as_strided((tensor.numel(),), (1,)).numpy()


def laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    if gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


@kernel
def _update(threads: int, arguments: tuple[Any, ...]) -> None:
    on_threads(_update_part, threads, arguments)


@kernel
def _update_part(
    thread: int,
    threads: int,
    gradient: Array,
    task_gradient: Array,
    constants: Array,
    parameter: Array,
    m: Any,
    v: Any,
    stiffness: Any,
    anchor: Any,
    integral: Any,
) -> None:
    # Numba compiles a version for each choice of buffers that are None, without those branches.
    size, epsilon, keep1, take1, keep2, take2, implicit = constants
    one = constants.dtype.type(1)
    first, last = share(thread, threads, len(parameter))
    for i in range(first, last):
        direction = gradient[i]
        if stiffness is not None:
            direction += stiffness[i] * (parameter[i] - anchor[i])
            if m is None:
                direction /= one + implicit * size * stiffness[i]
        if m is not None:
            mean = keep1 * m[i] + take1 * direction
            square = keep2 * v[i] + take2 * direction * direction
            m[i], v[i] = mean, square
            direction = mean / (np.sqrt(square) + epsilon)
        change = -size * direction
        if integral is not None:
            integral[i] -= task_gradient[i] * change
        parameter[i] += change
