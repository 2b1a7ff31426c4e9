"""Train several runs' phases in the same kernels, along a leading axis of their tensors."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from clbench.core.model import Model
from clbench.core.phase import Step, Trace
from clbench.core.terms import PathIntegral
from clbench.core.view import View, view_of
from clbench.engine.cuda.graph import replayed
from clbench.engine.loop import finish, freezing
from clbench.engine.update import OptimizerState, Update
from clbench.engine.work import Work, update_for


def shape_of(work: Work) -> Hashable:
    """Phases can share a stack if this is equal."""
    phase = work.phase
    model = view_of(work.model, phase.task.index, compact=work.plan.compaction.used).model
    sizes = tuple((name, tensor.shape) for name, tensor in model.state_dict().items())
    # Only the first run's Python attributes are used, so they must be everyone's.
    plain = repr(
        [
            [v for v in vars(part).values() if isinstance(v, int | float | str | tuple)]
            for part in model.modules()
        ]
    )
    budget = phase.steps, phase.batch_size, phase.optimizer, work.state.steps
    trained = tuple(phase.parameters or ())
    return (
        sizes,
        plain,
        budget,
        trained,
        phase.task.index,
        phase.task.head,
        work.plan,
        PathIntegral() in work.terms,
    )


def train_stacked(works: Sequence[Work]) -> list[Callable[[], Trace]]:
    """Return for each phase a function that ends it, so that one's divergence is its own."""
    first, phase = works[0], works[0].phase
    views = [view_of(w.model, phase.task.index, compact=w.plan.compaction.used) for w in works]
    noises = [work.streams.on_device(*work.purpose) for work in works]
    with ExitStack() as frozen:
        for view, work in zip(views, works, strict=True):
            frozen.enter_context(freezing(view.model, work.phase))
        tensors = _stack_models([view.model for view in views])
        updates = [update_for(view, work) for view, work in zip(views, works, strict=True)]
        update, forward = _stack_updates(updates, tensors), _StackedForward(views[0], first, noises)

        def take(index: int) -> list[Step]:
            steps = [
                Step(v.model, w.phase, index, w.batches) for v, w in zip(views, works, strict=True)
            ]
            outputs = forward(tensors, torch.stack([step.batch.x for step in steps]))
            for step, own in zip(steps, outputs.unbind(), strict=True):
                step.outputs = own
            losses, parameters = [step.loss.value for step in steps], [*update.parameters.values()]
            found = torch.autograd.grad(losses, parameters, materialize_grads=True)
            whole = Step(views[0].model, phase, index, first.batches)
            whole.gradients = dict(zip(update.parameters, found, strict=True))
            update.apply(whole, dict(whole.gradients))
            return steps

        indices, generators = range(phase.steps), [work.batches for work in works] + noises
        for steps in (
            replayed(take, indices, generators) if first.plan.cuda_graph else map(take, indices)
        ):
            for step, work in zip(steps, works, strict=True):
                work.after_step(step)
    for work, view in zip(works, views, strict=True):
        work.state.steps += phase.steps
        for parameter in view.model.parameters():
            parameter.data = parameter.data.clone()
    ends = zip(views, updates, works, strict=True)
    return [partial(finish, view, own, work.phase, phase.steps) for view, own, work in ends]


def _share(parts: Sequence[Tensor]) -> Tensor:
    """Stack tensors, and make each of them a view of its row."""
    whole = torch.stack([part.detach() for part in parts])
    for part, row in zip(parts, whole, strict=True):
        part.data = row
    return whole


def _stack_models(models: Sequence[Model]) -> dict[str, Tensor]:
    tensors = {
        name: _share([model.get_parameter(name) for model in models]).requires_grad_(
            p.requires_grad
        )
        for name, p in models[0].named_parameters()
    }
    for name, _ in models[0].named_buffers():
        tensors[name] = torch.stack([model.get_buffer(name) for model in models])
    return tensors


def _stack_updates(updates: Sequence[Update], tensors: dict[str, Tensor]) -> Update:
    """The update is element-wise, so one over the stacked tensors is all of them."""
    whole = copy.copy(updates[0])
    whole.parameters = {name: tensors[name] for name in whole.parameters}
    whole.gradient_integral = {
        name: _share([own.gradient_integral[name] for own in updates])
        for name in whole.gradient_integral
    }
    whole.state, whole.springs = OptimizerState(whole.state.steps), {}
    for name in whole.parameters:
        moments = zip(*(own.state.moments[name] for own in updates), strict=True)
        whole.state.moments[name] = [_share(parts) for parts in moments]
        if any(name in own.springs for own in updates):
            slack = torch.zeros_like(whole.start[name])
            stiffness, anchor = zip(
                *(own.springs.get(name, (slack, slack)) for own in updates), strict=True
            )
            whole.springs[name] = torch.stack(stiffness), torch.stack(anchor)
    return whole


class _StackedForward:
    """Runs one model over all runs' tensors. Each run's dropout comes from its own generator."""

    def __init__(self, view: View, work: Work, generators: Sequence[torch.Generator]) -> None:
        self.model, self.phase, self.generators = view.model, work.phase, generators
        self.shapes: list[torch.Size] | None = None

    def __call__(self, tensors: dict[str, Tensor], x: Tensor) -> Tensor:
        arguments = self.phase.task.index, self.phase.name
        if self.shapes is None:
            self.shapes = shapes = []

            def measure(p: float, activity: Tensor) -> Tensor:
                shapes.append(activity.shape)
                return activity

            with self._dropout(measure), torch.no_grad():
                self.model(x[0], *arguments)

        def forward(own: dict[str, Tensor], inputs: Tensor, noise: list[Tensor]) -> Tensor:
            waiting = iter(noise)
            with self._dropout(lambda p, activity: activity * (next(waiting) >= p) / (1 - p)):
                return torch.func.functional_call(self.model, own, (inputs, *arguments))

        noise = [x.new_empty((len(x), *shape), dtype=torch.float32) for shape in self.shapes]
        for draws in noise:
            for row, generator in zip(draws, self.generators, strict=True):
                row.uniform_(generator=generator)
        return torch.func.vmap(forward)(tensors, x, noise)

    @contextmanager
    def _dropout(self, replacement: Callable[[float, Tensor], Tensor]) -> Iterator[None]:
        layers = [m for m in self.model.modules() if type(m) is nn.Dropout and m.training and m.p]
        for layer in layers:
            vars(layer)["forward"] = partial(replacement, layer.p)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward
