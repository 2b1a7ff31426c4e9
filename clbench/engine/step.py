"""The one training step. Capture and stacking only repeat what this does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from clbench.core.model import Model
from clbench.core.phase import Phase, Step
from clbench.core.terms import Edit, ExtraLoss, Term
from clbench.engine.recorder import obstruct
from clbench.engine.update import Update
from clbench.errors import ClbenchError, Diverged


class Stepper:
    def __init__(self, terms: Sequence[Term], update: Update) -> None:
        self.update = update
        self.extra_losses = [term for term in terms if isinstance(term, ExtraLoss)]
        self.edits = [term for term in terms if isinstance(term, Edit)]

    def take(self, step: Step, constants: Tensor | None) -> None:
        """`constants` are the optimiser's numbers for this step, at its starting rate."""
        rate = step.rate
        for edit in self.edits:
            if edit.before:
                edit.before(step)
        if self.update.parameters:
            task_gradients = self._differentiate(step)
            self.update.apply(step, task_gradients, constants if step.rate == rate else None)
        for edit in self.edits:
            if edit.after:
                with torch.no_grad():
                    edit.after(step)
        if step.rate != rate:
            obstruct("an edit sets step.rate, which a Periodic or a schedule should do")

    def _differentiate(self, step: Step) -> dict[str, Tensor]:
        """Fill `step.gradients`, and return the task's own gradients for the path integral."""
        added = [extra.loss(step) for extra in self.extra_losses if extra.shares_pass]
        total = step.loss.value
        added += [extra.loss(step) for extra in self.extra_losses if not extra.shares_pass]
        apart = added and self.update.gradient_integral
        own = self._gradients(total, keep_graph=True) if apart else None
        for extra in self.extra_losses:
            total = total if extra.task_weight == 1 else total * extra.task_weight
        step.gradients = self._gradients(sum(added, total))
        return own or dict(step.gradients)

    def _gradients(self, loss: Tensor, *, keep_graph: bool = False) -> dict[str, Tensor]:
        parameters = self.update.parameters
        wanted = list(parameters.values())
        found = torch.autograd.grad(loss, wanted, None, keep_graph, materialize_grads=True)
        return dict(zip(parameters, found, strict=True))


class RecordedStep(Step):
    """A replay would keep the index that the recording saw."""

    def __getattribute__(self, name: str) -> Any:
        if name == "index":
            obstruct("the step reads step.index, where static code needs step.number")
        return super().__getattribute__(name)


@contextmanager
def freezing(model: Model, phase: Phase) -> Iterator[None]:
    """Freeze the parameters that a phase leaves out, until it ends."""
    parameters = dict(model.named_parameters())
    trained = set(parameters if phase.parameters is None else phase.parameters)
    if strangers := trained - parameters.keys():
        raise ClbenchError(f"Phase {phase.name!r} names no parameter: {min(strangers)!r}.")
    frozen = [p for name, p in parameters.items() if p.requires_grad and name not in trained]
    for parameter in frozen:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(True)


def require_finite(tensors: Sequence[Tensor], task: str) -> None:
    if tensors and not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
        raise Diverged(
            f"Training diverged to NaN or infinity on task {task!r}. "
            "Try a lower learning rate or strength."
        )
