from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from clbench import Phase, Refused, Run, Strategy, Task, Trace, inference, option, state
from clbench_strategies.layer_inputs import layer_inputs

_AT_ONCE = 500


@dataclass
class InferTask(Strategy):
    """Choose each test example's task from its input, so that no task ids are needed.

    Among the tasks t learned so far, with m(t) a mean over t's training examples:

        inputs:     the least |x - m(t)|
        features:   the greatest cos(h(x, t), m(t)), where h is what the last layer reads
        certainty:  the least entropy of the outputs for x as task t (Wortsman et al. 2020)
    """

    rule: Literal["inputs", "features", "certainty"] = option(
        "inputs", "The nearest mean input, the nearest mean features, or the least entropy."
    )
    per_class: bool = option(False, "Keep a mean for each of a task's classes, instead of one.")
    examples: int = option(5000, "The training examples behind a task's means.", ge=1)
    means: dict[int, Tensor] = state(dict)
    """For each task learned so far, a row for each of its means."""

    def setup(self, run: Run) -> None:
        if run.scenario.setting == "task":
            raise Refused("setting=task tells it the task. Set setting=domain or setting=class")
        if any(task.rewarded for task in run.tasks):
            raise Refused("it describes a task by its examples, and these tasks give only rewards")

    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        task, predict = phase.task, partial(run.model, task=phase.task.index)
        draw = phase.source or partial(task.sample, predict=predict)
        with torch.no_grad(), inference(run.model):
            mixed = draw(self.examples, run.generator("mixture")).tasks  # As under `joint`.
            others = set() if mixed is None else set(mixed.tolist()) - self.means.keys()
            for index in sorted({task.index, *others}):
                self.means[index] = self._means(run, run.tasks[index])

    def _means(self, run: Run, task: Task) -> Tensor:
        if self.rule == "certainty":
            return torch.empty(0)
        predict = partial(run.model, task=task.index)
        batch = task.sample(self.examples, run.generator("means"), predict)
        if self.rule == "features":
            rows = torch.cat([_features(run.model, x, task)[1] for x in batch.x.split(_AT_ONCE)])
        else:
            rows = _flat(batch.x)
        if not self.per_class:
            return rows.mean(0, keepdim=True)
        if batch.y.ndim != 1:
            raise Refused("per_class needs one label for each example")
        return torch.stack([rows[batch.y == label].mean(0) for label in batch.y.unique()])

    def infer_tasks(self, run: Run, x: Tensor) -> Tensor:
        if self.rule == "inputs":
            means = torch.cat(list(self.means.values()))
            tasks = [index for index, own in self.means.items() for _ in range(len(own))]
            # |x|^2 is the same for every mean.
            fits = torch.addmm(means.square().sum(1), _flat(x), means.T, beta=-0.5)
        else:
            tasks = list(self.means)
            fits = torch.stack([self._fit(run, run.tasks[index], x) for index in tasks], 1)
        return torch.tensor(tasks, device=x.device)[fits.argmax(1)]

    def _fit(self, run: Run, task: Task, x: Tensor) -> Tensor:
        view = run.view(task)
        if self.rule == "certainty":
            log_p = task.logits(view.model(x, task.index)).log_softmax(-1)
            return (log_p.exp() * log_p).flatten(1).sum(1)
        weight, features = _features(view.model, x, task)
        means = self.means[task.index]
        if weight in view.positions:  # The view has only the task's live units.
            means = means[:, view.positions[weight][1][0]]
        return (functional.normalize(features) @ functional.normalize(means).T).amax(1)


def _flat(x: Tensor) -> Tensor:
    return x.flatten(1) if x.is_floating_point() else x.flatten(1).float()


def _features(model: nn.Module, x: Tensor, task: Task) -> tuple[str, Tensor]:
    """Return the name of the last layer's weight, and what that layer reads, averaged over time."""
    read = layer_inputs(model, x, task.index)
    if not read:
        raise Refused("rule=features needs a network that ends in a linear layer")
    name, features = read[-1]
    return f"{name}.weight", features.reshape(len(x), -1, features.shape[-1]).mean(1)
