"""A phase's penalties, weight decay and masks, each merged into one value per parameter."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from clbench.core.optimizers import SGD
from clbench.core.phase import Phase
from clbench.core.terms import Mask, Penalty, Term
from clbench.core.view import View, live_part
from clbench.errors import ClbenchError


class Buffers(dict[str, Tensor]):
    """A tensor for each parameter, laid out like it. If they are of one type, all lie in `flat`."""

    def __init__(self, like: Mapping[str, Tensor], values: float | Mapping[str, Tensor]) -> None:
        self.flat, offset = None, 0
        if len({part.dtype for part in like.values()}) == 1:
            self.flat = next(iter(like.values())).new_empty(sum(map(torch.numel, like.values())))
        for name, part in like.items():
            own = torch.empty_like(part)
            if self.flat is not None:
                own = self.flat.as_strided(own.shape, own.stride(), offset)
            self[name], offset = own, offset + own.numel()
            if isinstance(values, Mapping):
                own.copy_(values[name].detach())
            else:
                own.fill_(values)


class Penalties:
    """Their gradient is stiffness x (parameter - anchor). Whatever no term asks for is None."""

    @torch.no_grad()
    def __init__(self, view: View, phase: Phase, terms: Sequence[Term], start: Buffers) -> None:
        self.view, self.start, self.anchor = view, start, start
        self.stiffness: Buffers | None = None
        self.implicit: Buffers | None = None
        """The part of the stiffness that SGD takes at the step's end."""
        self.mask: Buffers | None = None
        for term in terms:
            if isinstance(term, Penalty) and term.scale:
                for name, weights in self._trained(term.weights, "A penalty's weights"):
                    anchor = view.gather(name, term.anchor[name]) if term.anchor else None
                    implicit = term.implicit and isinstance(phase.optimizer, SGD)
                    stiffness = weights.to(start[name]) * (2 * term.scale)
                    self._add(name, stiffness, anchor, implicit)
            elif isinstance(term, Mask):
                for name, factors in self._trained(term.factors, "A mask's factors"):
                    self.mask = self.mask or Buffers(start, 1)
                    self.mask[name] *= factors
        if phase.weight_decay:
            self._decay(phase)

    def _trained(self, tensors: Mapping[str, Tensor], kind: str) -> Iterator[tuple[str, Tensor]]:
        shapes = {name: p.shape for name, p in self.view.whole.named_parameters()}
        for name, tensor in tensors.items():
            if tensor.shape != shapes.get(name):
                raise ClbenchError(
                    f"{kind} for {name!r} match no parameter. Use the names and shapes of "
                    "run.model.stabilised()."
                )
            if name in self.start:
                yield name, self.view.gather(name, tensor)

    def _add(self, name: str, stiffness: Tensor, anchor: Tensor | None, implicit: bool) -> None:
        """Two quadratics are one, whose anchor is the mean of theirs by stiffness."""
        self.stiffness = self.stiffness or Buffers(self.start, 0)
        total = self.stiffness[name].add_(stiffness)
        if implicit:
            self.implicit = self.implicit or Buffers(self.start, 0)
            self.implicit[name] += stiffness
        if anchor is not None and self.anchor is self.start:
            self.anchor = Buffers(self.start, self.start)
        if self.anchor is not self.start:
            own = self.start[name] if anchor is None else anchor.to(total)
            self.anchor[name].lerp_(own, torch.where(total == 0, 0, stiffness / total))

    def _decay(self, phase: Phase) -> None:
        """A weight that is gated off doesn't decay, since it holds what other tasks learned."""
        live = live_part(self.view.whole, phase.task.index).positions
        for name in (name for name in self.start if name.startswith("network.")):
            stiffness = torch.zeros_like(self.view.whole.get_parameter(name))
            stiffness[live.get(name, ...)] = phase.weight_decay
            self._add(name, self.view.gather(name, stiffness), stiffness.new_zeros(()), False)

    def add_gradient(
        self, gradients: dict[str, Tensor], parameters: Mapping[str, Tensor], size: Tensor | float
    ) -> None:
        for name, stiffness in (self.stiffness or {}).items():
            offset = parameters[name].detach() - self.anchor[name]
            gradients[name] = gradients[name].addcmul(stiffness, offset)
            if self.implicit:  # This solves w' = w - size x (gradient + stiffness x (w' - anchor)).
                gradients[name] /= 1 + size * self.implicit[name]
