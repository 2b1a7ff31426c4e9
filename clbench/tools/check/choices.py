"""The rule for `infer_tasks`: an example's task is chosen from that example's input alone."""

from collections.abc import Callable
from dataclasses import replace
from unittest import mock

import torch
from torch import Tensor

from clbench.core.run import Run
from clbench.core.task import Task
from clbench.runs.learner import Learner
from clbench.tools.check.probes import ProbeScenario
from clbench.tools.check.trial import HELD_OUT, VISITS, Skipped, Subject, finish, watch

_PROBES_PER_TASK = 4
_Choose = Callable[[Tensor], Tensor]


def choices_use_only_the_input(subject: Subject) -> str | None:
    if not any(strategy.overrides("infer_tasks") for strategy in subject.strategies()):
        raise Skipped("it infers no task")
    learner = subject.learner()
    if learner.run.scenario.setting == "task":
        setting = "class" if subject.scenario is ProbeScenario else "domain"
        learner = replace(subject, settings={**subject.settings, "setting": setting}).learner()
    finish(learner)
    tasks = [learner.run.tasks[index] for index in learner.run.order[:VISITS]]
    batches = [_while_scoring(learner, task, lambda choose, x: x) for task in tasks]
    probes = _probes(batches, learner.run.generator("probes"))
    reads: list[int] = []
    watch(learner.run.tasks, HELD_OUT, reads.append)

    def alone(choose: _Choose, x: Tensor) -> Tensor:
        reads.clear()
        chosen = torch.cat([choose(probe) for probe in probes.split(1)])
        return torch.full_like(chosen, -1) if reads else chosen

    def among_others(choose: _Choose, x: Tensor) -> Tensor:
        return choose(torch.cat([probes, x]))[: len(probes)]

    first, *others = (_while_scoring(learner, task, alone) for task in tasks)
    if (first < 0).any():
        return "`infer_tasks` reads a task's held-out data, which tells it the true task."
    if not all(torch.equal(first, other) for other in others):
        return (
            "the choice for an input changes with the true task that is being scored. Compute it "
            "from `x` and from what training left, and keep nothing between calls."
        )
    if not all(torch.equal(first, _while_scoring(learner, t, among_others)) for t in tasks):
        return (
            "the choice for an input changes with the other examples in its batch, which all come "
            "from one task. Treat each row of `x` by itself: take no mean or vote over them."
        )
    return None


def _probes(batches: list[Tensor], generator: torch.Generator) -> Tensor:
    """Return some inputs of each task, and blends of them, whose task is in doubt."""
    pure = torch.cat([x[:_PROBES_PER_TASK] for x in batches])
    if not pure.is_floating_point():
        return pure
    shares = torch.rand(len(pure), *[1] * (pure.ndim - 1), generator=generator).to(pure)
    return torch.cat([pure, pure.lerp(pure.roll(_PROBES_PER_TASK, 0), shares)])


def _while_scoring(
    learner: Learner, task: Task, ask: Callable[[_Choose, Tensor], Tensor]
) -> Tensor:
    """Score a task, and return what `ask` makes of the hook and of the first batch that it gets."""
    owner = next(s for s in learner.strategies.values() if s.overrides("infer_tasks"))
    hook, answers = owner.infer_tasks, []

    def asking(run: Run, x: Tensor) -> Tensor:
        answers.append(ask(lambda inputs: hook(run, inputs), x))
        return hook(run, x)

    with mock.patch.object(owner, "infer_tasks", asking):
        learner.scorer.score(task)
    return answers[0]
