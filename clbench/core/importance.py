"""Means of per-example gradients: the diagonal Fisher and its relatives."""

from collections.abc import Callable, Collection
from typing import Literal

import torch
from torch import Tensor

from clbench.core.model import inference
from clbench.core.per_example import powered_gradients
from clbench.core.run import Run
from clbench.core.task import Batch, Task
from clbench.errors import Refused


def gradient_moment(
    run: Run,
    task: Task,
    objective: Callable[[Tensor, Batch], Tensor],
    *,
    examples: int,
    power: float = 2,
    dropout: bool = False,
    names: Collection[str] | None = None,
    chunk: int = 256,
) -> dict[str, Tensor]:
    """Return the mean over training examples of |d objective / d parameter| ^ power.

    `objective(outputs, batch)` gives one value per example, or a row of values whose results
    are summed. It covers the stabilised parameters, or those of them in `names`, and leaves the
    model as it was.
    """
    view = run.view(task)
    wanted = [name for name in view.model.stabilised() if names is None or name in names]
    totals = {name: torch.zeros_like(view.model.get_parameter(name)) for name in wanted}
    examples = min(examples, 8) if run.rehearsal else examples
    generator, seen = run.generator("importance"), 0

    def predict(x: Tensor) -> Tensor:
        return view.model(x, task.index)

    def values(batch: Batch) -> Tensor:
        return objective(predict(batch.x), batch).reshape(len(batch.x), -1)

    with inference(view.model, dropout=dropout):
        while seen < examples:
            batch = task.sample(min(chunk, examples - seen), generator, predict)
            for name, part in powered_gradients(view.model, wanted, batch, values, power).items():
                totals[name] += part
            seen += len(batch.x)
    return view.expand({name: total / seen for name, total in totals.items()})


def fisher(
    run: Run,
    task: Task,
    *,
    examples: int,
    labels: Literal["sampled", "exact", "projected"] = "sampled",
    dropout: bool = False,
    names: Collection[str] | None = None,
) -> dict[str, Tensor]:
    """Return the diagonal of E[(d log p(y | x) / d parameter)^2], with y from the model itself.

    The expectation over y is sampled, or exact at one backward pass per class. "projected" sums
    the exact terms with random signs: one pass, no bias, and less noise than sampling if the model
    is confident. For a sequence, log p is the sum over the time steps that count.
    """

    def sampled(outputs: Tensor, batch: Batch) -> Tensor:
        model = torch.distributions.Categorical(logits=task.logits(outputs), validate_args=False)
        return _per_example(model.log_prob(model.sample()), batch)

    def exact(outputs: Tensor, batch: Batch) -> Tensor:
        if outputs.ndim > 2:
            raise Refused("an exact Fisher over whole sequences is intractable; use sampled labels")
        return _per_class(task.logits(outputs))

    def projected(outputs: Tensor, batch: Batch) -> Tensor:
        terms = _per_class(task.logits(outputs))
        signs = 2 * torch.randint_like(terms, 2) - 1
        return _per_example((terms * signs).sum(-1), batch)

    objective = {"sampled": sampled, "exact": exact, "projected": projected}[labels]
    return gradient_moment(run, task, objective, examples=examples, dropout=dropout, names=names)


def _per_class(logits: Tensor) -> Tensor:
    """Squaring the gradient of sqrt(p) log p, with sqrt(p) held fixed, weights it by p."""
    log_p = logits.log_softmax(-1)
    return (log_p.detach() / 2).exp() * log_p


def _per_example(values: Tensor, batch: Batch) -> Tensor:
    return (values if batch.mask is None else values * batch.mask).reshape(len(values), -1).sum(1)
