"""The reference update, in plain PyTorch: the penalty, the optimiser and the path integrals."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from clbench.core.optimizers import SGD
from clbench.core.phase import Phase, Step, Trace
from clbench.core.terms import Edit, PathIntegral, Penalty, Term
from clbench.core.view import View
from clbench.errors import ClbenchError


@dataclass
class OptimizerState:
    """What an optimiser has gathered, so that a later phase can carry on from it."""

    steps: int = 0
    moments: dict[str, list[Tensor]] = field(default_factory=dict)


class Update:
    """Moves the parameters of one phase. Every buffer has its parameter's memory layout."""

    def __init__(
        self, view: View, phase: Phase, terms: Sequence[Term], state: OptimizerState
    ) -> None:
        self.view, self.optimizer, self.state = view, phase.optimizer, state
        self.parameters: dict[str, Tensor] = {
            n: p for n, p in view.model.named_parameters() if p.requires_grad
        }
        self.start = {name: p.detach().clone() for name, p in self.parameters.items()}
        self.edits = [t.gradients for t in terms if isinstance(t, Edit) and t.gradients]
        for name, parameter in self.parameters.items():
            moments = state.moments.get(name, [self.optimizer.initial] * self.optimizer.moments)
            state.moments[name] = [torch.zeros_like(parameter).add_(m) for m in moments]
        self.springs: dict[str, tuple[Tensor, Tensor]] = {}
        for term in terms:
            if isinstance(term, Penalty) and term.scale:
                self._add_penalty(term)
        self.implicit = isinstance(self.optimizer, SGD) and any(
            isinstance(term, Penalty) and term.implicit for term in terms
        )
        self.gradient_integral = self._zeros(PathIntegral("gradient") in terms)
        self.reward_integral, self.reward_magnitude, self.last_change = (
            self._zeros(PathIntegral("reward") in terms) for _ in range(3)
        )
        self.last_reward = torch.zeros((), device=next(view.model.parameters()).device)

    def _zeros(self, wanted: bool) -> dict[str, Tensor]:
        return {name: torch.zeros_like(p) for name, p in self.parameters.items() if wanted}

    @torch.no_grad()
    def _add_penalty(self, penalty: Penalty) -> None:
        """Keep all the penalties on a parameter as one gradient, stiffness x (it - anchor)."""
        shapes = {name: p.shape for name, p in self.view.whole.named_parameters()}
        for name, weights in penalty.weights.items():
            if weights.shape != shapes.get(name):
                raise ClbenchError(
                    f"A penalty's weights for {name!r} match no parameter. Use the names and "
                    "shapes of run.model.stabilised()."
                )
            if name not in self.parameters:
                continue
            anchor = self.start[name]
            stiffness = torch.empty_like(anchor).copy_(self.view.gather(name, weights))
            stiffness *= 2 * penalty.scale
            if penalty.anchor is not None:
                given = self.view.gather(name, penalty.anchor[name])
                anchor = torch.empty_like(anchor).copy_(given)
            if name in self.springs:
                other_stiffness, other_anchor = self.springs[name]
                stiffness += other_stiffness
                share = torch.where(stiffness == 0, 0, other_stiffness / stiffness)
                anchor = anchor.clone().lerp_(other_anchor, share)
            self.springs[name] = stiffness, anchor

    def apply(self, step: Step, task_gradients: dict[str, Tensor]) -> None:
        """Take one step. `step.gradients` hold everything but the penalty."""
        self.state.steps += 1
        self._penalise_and_edit(step)
        if self.reward_integral:
            self._credit_last_change(step)
        with torch.no_grad():
            for name, parameter in self.parameters.items():
                gradient, moments = step.gradients[name], self.state.moments[name]
                change = self.optimizer.change(parameter, gradient, moments, self.state.steps)
                change = change if step.rate == 1 else change * step.rate
                parameter.add_(change)
                if self.gradient_integral:
                    self.gradient_integral[name].addcmul_(task_gradients[name], change, value=-1)
                if self.reward_integral:
                    self.last_change[name] = change

    def _penalise_and_edit(self, step: Step) -> None:
        for name, (stiffness, anchor) in self.springs.items():
            offset = self.parameters[name].detach() - anchor
            step.gradients[name] = step.gradients[name].addcmul(stiffness, offset)
            if self.implicit:  # This solves w' = w - size x (gradient + stiffness x (w' - anchor)).
                step.gradients[name] /= 1 + self.optimizer.learning_rate * step.rate * stiffness
        # Edits work in place. Autograd may give two parameters one tensor, or a broadcast one.
        places = set()
        for name, gradient in step.gradients.items() if self.edits else ():
            if self.gradient_integral or gradient.data_ptr() in places or 0 in gradient.stride():
                step.gradients[name] = gradient.clone()
            places.add(gradient.data_ptr())
        for edit in self.edits:
            edit(step)

    def _credit_last_change(self, step: Step) -> None:
        """An update's effect on the reward is seen one batch later."""
        if step.loss.reward is None:
            raise ClbenchError("A path integral of reward needs a task that gives rewards.")
        gain = step.loss.reward.detach() - self.last_reward
        self.last_reward = step.loss.reward.detach()
        for name, change in self.last_change.items():
            self.reward_integral[name] += change * gain
            self.reward_magnitude[name] += (change * gain).abs()

    def running_sums(self) -> dict[str, Tensor]:
        """Return what the steps so far have gathered, besides the parameters."""
        sums = {
            f"moment{i} {n}": m for n, own in self.state.moments.items() for i, m in enumerate(own)
        }
        for kind in ("gradient_integral", "reward_integral", "reward_magnitude", "last_change"):
            sums |= {f"{kind} {name}": part for name, part in getattr(self, kind).items()}
        return sums | {"last_reward": self.last_reward}

    @torch.no_grad()
    def trace(self, steps: int) -> Trace:
        displacement = {name: p - self.start[name] for name, p in self.parameters.items()}
        sums = displacement, self.gradient_integral, self.reward_integral, self.reward_magnitude
        stabilised = [name for name in self.view.whole.stabilised() if name in self.parameters]
        return Trace(steps, stabilised, *map(self.view.expand, sums))
