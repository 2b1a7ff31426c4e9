"""From a step's gradients to its change of the parameters: penalties, edits, the optimiser."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor

from clbench.core.optimizers import Descent
from clbench.core.phase import Phase, Step, Trace
from clbench.core.terms import Edit, PathIntegral, Term
from clbench.core.view import View
from clbench.engine.memory_layout import laid_out_like
from clbench.engine.penalties import Buffers, Penalties
from clbench.engine.recorder import Kernel
from clbench.errors import ClbenchError


@dataclass
class OptimizerState:
    """What an optimiser has gathered, so that a later phase can carry on from it."""

    steps: int = 0
    moments: dict[str, list[Tensor]] = field(default_factory=dict)


class Update:
    """Moves the parameters of one phase, in plain PyTorch and under any optimiser."""

    def __init__(
        self, view: View, phase: Phase, terms: Sequence[Term], state: OptimizerState
    ) -> None:
        self.view, self.phase, self.earlier_steps = view, phase, state.steps
        self.parameters: dict[str, Tensor] = {
            n: p for n, p in view.model.named_parameters() if p.requires_grad
        }
        self.start = Buffers(self.parameters, self.parameters)
        self.penalties = Penalties(view, phase, terms, self.start)
        self.edits = [t.gradients for t in terms if isinstance(t, Edit) and t.gradients]
        optimizer = phase.optimizer
        self.moments = [Buffers(self.start, optimizer.initial) for _ in range(optimizer.moments)]
        for name in self.parameters:
            for own, carried in zip(self.moments, state.moments.get(name, ()), strict=False):
                own[name].copy_(carried)
            state.moments[name] = [own[name] for own in self.moments]
        self.gradient_integral = self._zeros(PathIntegral("gradient") in terms)
        self.reward_integral, self.reward_magnitude, self.last_change = (
            self._zeros(PathIntegral("reward") in terms) for _ in range(3)
        )
        self.last_reward = torch.zeros((), device=view.model.head_bounds.device)

    def _zeros(self, wanted: bool) -> Buffers:
        return Buffers(self.start if wanted else {}, 0)

    def constants(self, steps: range, rate: float) -> Tensor | None:
        """Return a row for each step, of the numbers that `apply` would otherwise work out."""
        return None

    def _rate(self, index: int, rate: float) -> float:
        schedule = self.phase.schedule
        return rate * schedule(index / self.phase.steps) if schedule else rate

    def apply(
        self, step: Step, task_gradients: dict[str, Tensor], row: Tensor | None = None
    ) -> None:
        """Take one step. `step.gradients` hold everything but the penalties."""
        if self.reward_integral:
            self._credit_last_change(step)
        self._move(step, task_gradients, row)
        for name, before in self.last_change.items():
            before.neg_().add_(self.parameters[name].detach())

    def _move(self, step: Step, task_gradients: dict[str, Tensor], row: Tensor | None) -> None:
        optimizer, index = self.phase.optimizer, step.index
        self._penalise_and_edit(step, optimizer.learning_rate * self._rate(index, step.rate))
        rate, t = self._rate(index, step.rate), self.earlier_steps + index + 1
        with torch.no_grad():
            for name, parameter in self.parameters.items():
                moments = [own[name] for own in self.moments]
                change = optimizer.change(parameter, step.gradients[name], moments, t)
                change = change if rate == 1 else change * rate
                change = change * self.penalties.mask[name] if self.penalties.mask else change
                if self.gradient_integral:
                    self.gradient_integral[name].addcmul_(task_gradients[name], change, value=-1)
                parameter.add_(change)

    def _penalise_and_edit(self, step: Step, size: Tensor | float) -> None:
        self.penalties.add_gradient(step.gradients, self.parameters, size)
        # Edits work in place. Autograd may give two parameters one tensor, or a broadcast one.
        places = set()
        for name, gradient in step.gradients.items() if self.edits else ():
            if self.gradient_integral or gradient.data_ptr() in places or 0 in gradient.stride():
                step.gradients[name] = gradient.clone()
            places.add(gradient.data_ptr())
        for edit in self.edits:
            self._edit(edit, step)

    def _edit(self, edit: Callable[[Step], None], step: Step) -> None:
        """An edit may change or replace a gradient, in `step.gradients` or as `.grad`."""
        given = dict(step.gradients)
        backwards: set[Tensor] = set()  # With `backward`, it borrows `.grad` for another gradient.
        with ExitStack() as hooks:
            for name, parameter in self.parameters.items():
                parameter.grad = given[name]
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(backwards.add))
            edit(step)
        for name, parameter in self.parameters.items():
            left, parameter.grad = parameter.grad, None
            if left is not given[name] and not backwards:
                step.gradients[name] = torch.zeros_like(parameter) if left is None else left
            elif left is not given[name] and left is not None:
                raise ClbenchError(
                    "An edit cleared .grad and called backward, so it is unclear which gradient "
                    "counts. Use torch.autograd.grad, and put the result into step.gradients."
                )
            step.gradients[name] = step.gradients[name].detach().to(parameter.dtype)

    @torch.no_grad()
    def _credit_last_change(self, step: Step) -> None:
        """An update's effect on the reward is seen one batch later."""
        if step.loss.reward is None:
            raise ClbenchError("A path integral of reward needs a task that gives rewards.")
        gain = step.loss.reward - self.last_reward
        self.last_reward.copy_(step.loss.reward)
        for name, change in self.last_change.items():
            credit = change * gain
            self.reward_integral[name] += credit
            self.reward_magnitude[name] += credit.abs()
            change.copy_(self.parameters[name])

    def running_sums(self) -> dict[str, Tensor]:
        """Return what the steps so far have gathered, besides the parameters."""
        sums = {f"moment{i} {n}": m for i, own in enumerate(self.moments) for n, m in own.items()}
        for kind in ("gradient_integral", "reward_integral", "reward_magnitude", "last_change"):
            sums |= {f"{kind} {name}": part for name, part in getattr(self, kind).items()}
        return sums | {"last_reward": self.last_reward}

    @torch.no_grad()
    def trace(self, steps: int) -> Trace:
        displacement = {name: p - self.start[name] for name, p in self.parameters.items()}
        sums = displacement, self.gradient_integral, self.reward_integral, self.reward_magnitude
        stabilised = [name for name in self.view.whole.stabilised() if name in self.parameters]
        return Trace(steps, stabilised, *map(self.view.expand, sums))


class FusedUpdate(Update):
    """The same under a `Descent`, by one kernel whose numbers are a row on the device."""

    def __init__(
        self, view: View, phase: Phase, terms: Sequence[Term], state: OptimizerState, kernel: Kernel
    ) -> None:
        super().__init__(view, phase, terms, state)
        assert isinstance(phase.optimizer, Descent)
        self.optimizer, self.kernel, penalties = phase.optimizer, kernel, self.penalties
        pulls = penalties.stiffness, penalties.stiffness and penalties.anchor, penalties.implicit
        buffers = [*self.optimizer.m_and_v(self.moments), self.gradient_integral]
        # An edit must see the penalties, so then they are added before the kernel.
        buffers += [*([None] * 3 if self.edits else pulls), penalties.mask]
        self.flat = [part.flat if part else None for part in buffers]

    def constants(self, steps: range, rate: float) -> Tensor:
        rows, like = [], next(iter(self.start.values()))
        for index in steps:
            size, *rest = self.optimizer.constants(self.earlier_steps + index + 1)
            rows.append([size * self._rate(index, rate), *rest])
        return torch.tensor(rows, dtype=like.dtype).to(like.device, non_blocking=True)

    def _move(self, step: Step, task_gradients: dict[str, Tensor], row: Tensor | None) -> None:
        row = self._row(step) if row is None else row
        if self.edits:
            rate = step.rate
            self._penalise_and_edit(step, row[0])
            row = row if step.rate == rate else self._row(step)
        gradients, own = [], []
        for name, like in self.start.items():
            # The kernel knows only memory, and code may have assigned to `parameter.data`.
            parameter = self.parameters[name]
            if (moved := laid_out_like(like, parameter)) is not parameter:
                parameter.data = moved.detach()
            gradients.append(laid_out_like(like, step.gradients[name]))
            differs = self.gradient_integral and task_gradients[name] is not step.gradients[name]
            own.append(laid_out_like(like, task_gradients[name]) if differs else gradients[-1])
        with torch.no_grad():
            self.kernel(list(self.parameters.values()), gradients, own, row, *self.flat)

    def _row(self, step: Step) -> Tensor:
        return self.constants(range(step.index, step.index + 1), step.rate)[0]
