"""Short runs in memory, for rules to compare."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from clbench.config.spec import Resolver
from clbench.core.classification import Classification
from clbench.core.scenario import Curriculum
from clbench.core.task import Task
from clbench.runs import checkpoint
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.learner import Learner, Watcher
from clbench.tools.check.probes import PROBES

VISITS = 3
ROUNDING = 1e-7
HELD_OUT = ("scored", "score")
_SCORED_EXAMPLES = 64


class Skipped(Exception):
    """The rule doesn't apply."""


@dataclass
class Ending:
    """How a trial ended: the model's tensors, and each visited task's scores."""

    tensors: dict[str, Tensor]
    scores: list[dict[str, float]]

    def differs(self, other: "Ending", tolerance: float = 0.0) -> str | None:
        """Name something that differs by more than `tolerance`."""
        for name, ours in self.tensors.items():
            theirs = other.tensors.get(name)
            if theirs is None or theirs.shape != ours.shape:
                return name
            if not torch.allclose(ours.double(), theirs.double(), rtol=tolerance, atol=tolerance):
                return name
        return "the scores" if not tolerance and self.scores != other.scores else None


@dataclass
class Subject:
    scenario: Any
    strategy: Any
    settings: Mapping[str, Any]
    execution: Execution
    _baseline: Ending | None = field(default=None, init=False)

    def strategies(self) -> list[Any]:
        return list(Resolver(self.scenario, self.strategy).strategies.values())

    def curriculum(self, seed: int = 0, **changes: Any) -> Curriculum:
        spec = Resolver(self.scenario, self.strategy).resolve({**self.settings, **changes}, seed)
        return Job(spec, self.execution).curriculum

    def learner(
        self,
        *,
        prepare: Callable[[Curriculum], object] = lambda curriculum: None,
        exact_engine: str | None = None,
        seed: int = 0,
        stacked: bool = False,
    ) -> Learner:
        """With `exact_engine`, work in float64 and without dropout, under that engine."""
        curriculum, execution = self.curriculum(seed), replace(self.execution, stacked=stacked)
        for task in curriculum.tasks:
            if isinstance(task, Classification):
                first = torch.arange(min(len(task.scored), _SCORED_EXAMPLES))
                task.scored = task.scored.subset(first)
        prepare(curriculum)
        if exact_engine:
            execution = replace(execution, engine=exact_engine, dtype=torch.float64)
        spec = Resolver(self.scenario, self.strategy).resolve(self.settings, seed)
        learner = Learner(spec, curriculum, execution)
        for part in learner.run.model.modules() if exact_engine else ():
            if isinstance(part, nn.Dropout):
                part.p = 0.0
        return learner

    @contextmanager
    def exactly(self) -> Iterator[None]:
        """A strategy's own tensors must be exact too. Other scenarios may count on float32."""
        usual = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64 if self.scenario in PROBES else usual)
        try:
            yield
        finally:
            torch.set_default_dtype(usual)

    def baseline(self) -> Ending:
        self._baseline = self._baseline or finish(self.learner())
        return self._baseline

    def resumed(self, learner: Learner) -> Learner:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint.write(Path(folder, checkpoint.NAME), learner.save())
            fresh = self.learner()
            fresh.restore(checkpoint.read(Path(folder, checkpoint.NAME))[0])
        return fresh


def finish(
    learner: Learner,
    between: Callable[[Learner], Learner] = lambda learner: learner,
    watcher: Watcher | None = None,
) -> Ending:
    for visit in range(len(learner.run.order[:VISITS])):
        learner = between(learner) if visit else learner
        learner.learn(watcher or Watcher())
    return ending(learner)


def ending(learner: Learner) -> Ending:
    order = learner.run.order[:VISITS]
    tensors = {name: tensor.clone() for name, tensor in learner.run.model.state_dict().items()}
    return Ending(tensors, [learner.scorer.score(learner.run.tasks[index]) for index in order])


def watch(
    tasks: Sequence[Task], attributes: tuple[str, ...], note: Callable[[int], object]
) -> None:
    """From now on, give `note` a task's index whenever one of these attributes of it is used."""
    for task in tasks:

        class Watched(type(task)):  # type: ignore[misc]
            def __getattribute__(self, name: str) -> Any:
                if name in attributes:
                    note(self.index)
                return super().__getattribute__(name)

        task.__class__ = Watched
