from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from clbench import Mask, Model, Phase, Refused, Run, Strategy, Task, Term, Trace
from clbench_strategies.weight_masks import BitTables, hold_statistics, own_head, packed, trainable


class SupSup(Strategy):
    """Supermasks in superposition: the weights stay random, and each task learns which to use.

    Wortsman et al. 2020. With a score s for each weight, which starts within +-1/sqrt(fan-in):

        a weight is +-sqrt(2 / fan-in), and is used where s > 0
        s gets the gradient of that mask, as if the threshold weren't there

    A task keeps one bit for each weight. If it has a head of its own, that trains as usual.
    """

    needs_task_ids = True

    @torch.no_grad()
    def setup(self, run: Run) -> None:
        head = own_head(run.model, run.tasks[0])
        masked = {n: w for n, w in trainable(run.model).items() if w.ndim > 1 and n not in head}
        if not masked:
            raise Refused("this network has no weights to mask")
        for weight in masked.values():
            weight.bernoulli_().mul_(2).sub_(1).mul_((2 / weight[0].numel()) ** 0.5)
        self.masks = Supermasks(run.model, list(masked), len(run.tasks))
        run.model.attach("supsup", self.masks)

    def phases(self, run: Run, task: Task) -> Iterator[Phase]:
        masks = self.masks
        scores = nn.ParameterList(self._scores(run, task, name) for name in masks.shapes)
        masks.learning, masks.scores = task.index, scores
        trained = [*run.model.names_in("modulators"), *own_head(run.model, task)]
        yield replace(run.scenario.phase(task), parameters=trained, carry_optimizer=False)
        masks.learning, masks.scores = None, nn.ParameterList()
        hold_statistics(run.model)

    def _scores(self, run: Run, task: Task, name: str) -> Tensor:
        weight = run.model.get_parameter(name)
        scores = weight.new_empty(weight.shape).uniform_(-1, 1) * weight[0].numel() ** -0.5
        if task.index in run.order[: run.visit]:  # A second visit starts from the task's mask.
            return scores.abs() * (2 * self.masks.of(name, task.index) - 1)
        return scores

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        if head := own_head(run.model, phase.task):
            yield Mask(head)

    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        for name, scores in zip(self.masks.shapes, self.masks.scores, strict=True):
            self.masks.table(name)[phase.task.index] = packed(scores > 0)


class Supermasks(BitTables):
    """A row of bits for each task, and the scores of the task that is being learned."""

    static = True

    def __init__(self, model: Model, names: Sequence[str], tasks: int) -> None:
        super().__init__(model, names, tasks, 255)
        self.learning: int | None = None
        self.scores = nn.ParameterList()

    def of(self, name: str, task: int) -> Tensor:
        return self.unpacked(name, self.table(name)[task])

    def weight_factors(self, task: int) -> dict[str, Tensor]:
        if task == self.learning:
            return dict(zip(self.shapes, map(StraightThrough.apply, self.scores), strict=True))
        return {name: self.of(name, task) for name in self.shapes}


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor) -> Tensor:
        return scores.sign().relu_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
