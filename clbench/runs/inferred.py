"""Score without task ids: a strategy chooses each example's task from its input."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache

import torch
from torch import Tensor

from clbench.core.classification import Classification
from clbench.core.model import IMPOSSIBLE_LOGIT, inference
from clbench.core.run import Run
from clbench.core.task import Task
from clbench.errors import Refused


class Inferred:
    """Predicts each example as the task that was chosen for it, while one task is scored."""

    def __init__(
        self, run: Run, choose: Callable[[Tensor], Tensor], task: Task, closing: ExitStack
    ) -> None:
        self.run, self.choose, self.task = run, choose, task
        self.choices: list[Tensor] = []
        closing.enter_context(torch.no_grad())
        closing.enter_context(inference(run.model))
        # Most choices are right, so that task's sub-network is worth cutting out. This is the
        # only use of the true task, and the whole model would give the same outputs.
        self.likely = run.view(task).model
        closing.enter_context(run.layers(self.likely))
        self._ready_whole = cache(lambda: closing.enter_context(run.layers(run.model)))
        self._classes = cache(lambda index: _classes_of(run.tasks[index]))

    def __call__(self, x: Tensor) -> Tensor:
        chosen = self._checked(self.choose(x), x)
        self.choices.append(chosen)
        outputs = self._outputs(x, chosen)
        if self.run.scenario.setting == "class":
            return self._own_classes(outputs, chosen)
        return outputs

    def accuracy(self) -> Tensor:
        """Return the share of the examples so far whose task was chosen rightly."""
        return (torch.cat(self.choices) == self.task.index).double().mean()

    def _checked(self, chosen: Tensor, x: Tensor) -> Tensor:
        shaped = isinstance(chosen, Tensor) and chosen.shape == x.shape[:1]
        if not shaped or chosen.is_floating_point():
            raise Refused("`infer_tasks` must return a tensor with an integer for each example")
        if ((chosen < 0) | (chosen >= len(self.run.tasks))).any():
            raise Refused(f"`infer_tasks` must choose among tasks 0 to {len(self.run.tasks) - 1}")
        return chosen.to(x.device, torch.long)

    def _outputs(self, x: Tensor, chosen: Tensor) -> Tensor:
        whole, right = self.run.model, chosen == self.task.index
        if self.likely is whole:
            return whole(x, self.task.index if right.all() else chosen)
        if right.all():
            return self.likely(x, self.task.index)
        self._ready_whole()
        if not right.any():
            return whole(x, chosen)
        # With a tensor of ids, heads of different sizes are padded alike.
        own = self.likely(x[right], chosen[right])
        outputs = own.new_empty(len(x), *own.shape[1:])
        outputs[right], outputs[~right] = own, whole(x[~right], chosen[~right])
        return outputs

    def _own_classes(self, outputs: Tensor, chosen: Tensor) -> Tensor:
        """Choosing a task also chooses the classes that compete."""
        present, which = chosen.unique(return_inverse=True)
        allowed = outputs.new_zeros(len(present), outputs.shape[-1], dtype=torch.bool)
        for row, index in zip(allowed, present.tolist(), strict=True):
            row[self._classes(index)] = True
        allowed = allowed[which].view(len(chosen), *[1] * (outputs.ndim - 2), -1)
        return outputs.masked_fill(~allowed, IMPOSSIBLE_LOGIT)


def _classes_of(task: Task) -> Tensor | slice:
    return task.train.labels.unique() if isinstance(task, Classification) else slice(None)
