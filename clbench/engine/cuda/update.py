"""The fused update as a Triton kernel."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from clbench.core.phase import Phase, Step
from clbench.core.terms import Term
from clbench.core.view import View
from clbench.engine.cpu.update import FusedUpdate, laid_out_like
from clbench.engine.update import OptimizerState

BLOCK = 1024


class TritonUpdate(FusedUpdate):
    """A CUDA graph bakes in Python's numbers, so each step's constants are a row on the device."""

    def __init__(
        self, view: View, phase: Phase, terms: Sequence[Term], state: OptimizerState
    ) -> None:
        super().__init__(view, phase, terms, state)
        self.last_step = state.steps + phase.steps

    @cached_property
    def schedule(self) -> tuple[Tensor, Tensor]:
        """The constants of each step that is left, and the row of the current one."""
        like = next(iter(self.parameters.values()))
        rows = [self.constants(t) for t in range(self.state.steps, self.last_step + 1)]
        return like.new_tensor(rows), torch.zeros((), dtype=torch.int64, device=like.device)

    def move(self, step: Step, task_gradients: dict[str, Tensor]) -> None:
        table, row = self.schedule
        with torch.cuda.device(table.device if table.is_cuda else -1):
            for name, parameter in self.parameters.items():
                gradient = own = laid_out_like(parameter, step.gradients[name])
                if self.gradient_integral:
                    own = laid_out_like(parameter, task_gradients[name])
                size = parameter.numel()
                update_kernel[(triton.cdiv(size, BLOCK),)](
                    gradient, own, table, row, step.rate, size, *self.tensors(name), BLOCK=BLOCK
                )
        row += 1


def _update(  # type: ignore[no-untyped-def]
    gradient, task_gradient, table, row, rate, count, parameter, m, v, stiffness, anchor, integral,
    BLOCK: tl.constexpr,
):  # fmt: skip
    # Triton compiles a version for each choice of buffers that are None, and reads annotations.
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, constants = at < count, table + 7 * tl.load(row)
    value, direction = tl.load(parameter + at, inside), tl.load(gradient + at, inside)
    if stiffness is not None:
        spring = tl.load(stiffness + at, inside)
        direction += spring * (value - tl.load(anchor + at, inside))
        if m is None:
            direction /= 1 + tl.load(constants + 6) * tl.load(constants) * rate * spring
    if m is not None:
        mean = tl.load(constants + 2) * tl.load(m + at, inside) + tl.load(constants + 3) * direction
        square = tl.load(constants + 4) * tl.load(v + at, inside)
        square += tl.load(constants + 5) * direction * direction
        tl.store(m + at, mean, inside)
        tl.store(v + at, square, inside)
        direction = mean / (tl.sqrt(square) + tl.load(constants + 1))
    change = -tl.load(constants) * rate * direction
    if integral is not None:
        gained = tl.load(task_gradient + at, inside) * change
        tl.store(integral + at, tl.load(integral + at, inside) - gained, inside)
    tl.store(parameter + at, value + change, inside)


update_kernel: Any = triton.jit(_update)
