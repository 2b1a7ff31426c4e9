"""The one training loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from clbench.core.model import Model
from clbench.core.phase import Phase, Step, Trace
from clbench.core.terms import Edit, ExtraLoss
from clbench.core.view import View, view_of
from clbench.engine.cuda.graph import replayed
from clbench.engine.layers import fast_layers
from clbench.engine.partway import Partway
from clbench.engine.plan import has_code
from clbench.engine.update import Update
from clbench.engine.work import Work, update_for
from clbench.errors import ClbenchError, Diverged

# Reading the loss makes the host wait for a GPU.
_STEPS_BETWEEN_CHECKS = 200


def train(work: Work) -> Trace:
    """Run one phase. The global generator, which is seeded for it, draws its dropout."""
    phase, plan = work.phase, work.plan
    view = view_of(work.model, phase.task.index, compact=plan.compaction.used)
    extra_losses = [term for term in work.terms if isinstance(term, ExtraLoss)]
    edits = [term for term in work.terms if isinstance(term, Edit)]
    with (
        work.streams.globally(*work.purpose),
        freezing(view.model, phase),
        fast_layers(
            view.model,
            dropout=plan.cheap_dropout.used,
            products=plan.sparse_products.used,
            relayout=not has_code(phase, work.terms),
        ),
    ):
        update = update_for(view, work)
        partway = Partway(work, update)
        steps, rate = partway.resume()

        def take(index: int) -> list[Step]:
            step = Step(view.model, phase, index, work.batches, rate)
            for edit in edits:
                if edit.before:
                    edit.before(step)
            update.apply(step, _differentiate(step, extra_losses, update))
            for edit in edits:
                if edit.after:
                    with torch.no_grad():
                        edit.after(step)
            return [step]

        indices, start = range(steps, phase.steps), update.state.steps - steps
        for (step,) in (
            replayed(take, indices, [work.batches]) if plan.cuda_graph else map(take, indices)
        ):
            rate, steps = step.rate, step.index + 1
            if steps % _STEPS_BETWEEN_CHECKS == 0:
                require_finite([step.loss.value], phase.task.name)
            work.after_step(step)
            if phase.until and phase.until(step):
                break
            partway.save_if_due(steps, rate)
        update.state.steps = start + steps
    return finish(view, update, phase, steps)


def finish(view: View, update: Update, phase: Phase, steps: int) -> Trace:
    require_finite(list(view.model.parameters()), phase.task.name)
    view.write_back()
    return update.trace(steps)


def _differentiate(step: Step, extras: list[ExtraLoss], update: Update) -> dict[str, Tensor]:
    """Fill `step.gradients`, and return the task's own gradients for the path integral."""

    def gradients(loss: Tensor, keep_graph: bool = False) -> dict[str, Tensor]:
        parameters = list(update.parameters.values())
        found = torch.autograd.grad(loss, parameters, None, keep_graph, materialize_grads=True)
        return dict(zip(update.parameters, found, strict=True))

    total, added = step.loss.value, [extra.loss(step) for extra in extras]
    own = gradients(total, keep_graph=True) if extras and update.gradient_integral else None
    for extra in extras:
        total = total * extra.task_weight
    step.gradients = gradients(sum(added, total))
    return own or dict(step.gradients)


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
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise Diverged(
            f"Training diverged to NaN or infinity on task {task!r}. "
            "Try a lower learning rate or strength."
        )
