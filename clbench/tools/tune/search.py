"""One search: a scenario, a combination and a space. It is stored, and so it resumes."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import filelock
import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from clbench.config.spec import Resolver, Spec
from clbench.errors import Diverged, Refused
from clbench.results import Result
from clbench.runs import checkpoint
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.tools.tune import space
from clbench.tools.tune.space import Axis, Point
from clbench.ui.progress import ConsoleProgress, Progress
from clbench.ui.tables import pairs

# What past tasks may yet regain, on average, when a trial's best possible end is worked out.
_RECOVERY = 0.01
_RANDOM_TRIALS = 5


class Hopeless(BaseException):
    """Stops a run as an interruption does, so that its folder doesn't read as failed."""


@dataclass(frozen=True)
class Trial:
    point: Point
    state: str
    score: float | None
    """The validation average, or for a pruned trial the most that it could have reached."""


class Search:
    def __init__(
        self,
        resolver: Resolver,
        fixed: Mapping[str, Any],
        axes: Mapping[str, Axis],
        seeds: int,
        tasks: int | None,
        execution: Execution,
    ) -> None:
        self.resolver, self.axes, self.execution = resolver, axes, execution
        self.fixed, self.seeds, self.tasks = {**fixed, "score_on": "validation"}, seeds, tasks
        job = Job(self.spec(space.grid(axes)[0], 0), execution)
        job.rehearse()
        # The bound assumes scores of at most one, which a revisit or a reward would break.
        tasks_once = len(job.curriculum.order) == len(job.curriculum.tasks)
        self.prunable = tasks_once and not any(task.rewarded for task in job.curriculum.tasks)
        self.identity = json.dumps([job.hash, job.visits, seeds, repr(axes)])

    def spec(self, point: Point, seed: int) -> Spec:
        return self.resolver.resolve(self.fixed | point, seed, self.tasks)

    def run(self, sampled: int | None, *, prune: bool) -> list[Trial]:
        """Try the grid and its midpoint or, with `sampled`, that many trials of TPE."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        name = hashlib.sha256(f"{self.identity} {bool(sampled)} {prune}".encode()).hexdigest()[:12]
        journal = self.execution.out / f"search-{name}.log"
        journal.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(journal.with_suffix(".guard")):
            # Optuna's own lock would outlive a killed process.
            storage = JournalStorage(JournalFileBackend(str(journal), _AlreadyLocked(str(journal))))
            self.prune = prune and self.prunable
            self.study = optuna.create_study(
                storage=storage, study_name=name, direction="maximize", load_if_exists=True
            )
            for left in self.study.get_trials(states=[TrialState.RUNNING]):
                if "point" in left.user_attrs:
                    self._finish(left.number, left.user_attrs["point"])
                else:
                    self.study.tell(left.number, state=TrialState.FAIL)
            if sampled:
                self._sample(sampled)
            else:
                self._sweep()
            return self._trials()

    def _trials(self) -> list[Trial]:
        return [self._summary(trial) for trial in self.study.trials if "point" in trial.user_attrs]

    def _summary(self, trial: FrozenTrial) -> Trial:
        state = {"FAIL": "failed"}.get(trial.state.name, trial.state.name.lower())
        bound = self.study.user_attrs.get(f"bound {trial.number}")
        return Trial(trial.user_attrs["point"], state, bound if state == "pruned" else trial.value)

    def _sweep(self) -> None:
        points = space.grid(self.axes)
        for point in points:
            self._try_once(point)
        complete = [t for t in self._trials() if t.state == "complete" and t.point in points]
        for middle in space.midpoints(self.axes, [(t.point, t.score or 0.0) for t in complete]):
            self._try_once(middle)

    def _try_once(self, point: Point) -> None:
        if point not in [trial.point for trial in self._trials()]:
            self._start(self.study.ask(), point)

    def _sample(self, trials: int) -> None:
        while (done := len(self._trials())) < trials:
            # A seed per trial makes a resumed search draw what an unbroken one does.
            self.study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS, seed=done
            )
            trial = self.study.ask()
            self._start(
                trial, {name: axis.suggest(trial, name) for name, axis in self.axes.items()}
            )

    def _start(self, trial: optuna.Trial, point: Point) -> None:
        trial.set_user_attr("point", point)
        self._finish(trial.number, point)

    def _finish(self, number: int, point: Point) -> None:
        complete = [t.score or 0.0 for t in self._trials() if t.state == "complete"]
        total = 0.0
        try:
            for seed in range(self.seeds):
                job = Job(self.spec(point, seed), self.execution)
                watch = _Pruner(
                    total, seed, self.seeds, max(complete, default=None) if self.prune else None
                )
                try:
                    total += _objective(job.execute(watch))
                except Hopeless:
                    (job.folder / checkpoint.NAME).unlink(missing_ok=True)
                    raise
            self.study.tell(number, total / self.seeds)
        except Hopeless:
            self.study.set_user_attr(f"bound {number}", watch.bound)
            self.study.tell(number, state=TrialState.PRUNED)
        except (Diverged, Refused):
            self.study.tell(number, state=TrialState.FAIL)
        ended = self._summary(self.study.trials[number])
        score = "" if ended.score is None else f" {ended.score:.4f}"
        label = f"{job.spec.scenario_name} {job.spec.strategy_name} {pairs(point)}"
        ConsoleProgress().message(f"{label}: {ended.state}{score}")


def _objective(result: Result) -> float:
    """Returns are averaged on a log-like scale, so that no one game's size picks the winner."""
    final = result.matrix.iloc[-1].dropna().to_numpy()
    return float(np.mean(final if result.in_percent else np.arcsinh(final)))


class _Pruner(Progress):
    """Stops a trial that can't catch the best even if all that is still to come were perfect.

    Comparing trials midway would favour weak penalties, which lead early and lose late.
    """

    def __init__(self, earlier: float, seed: int, seeds: int, best: float | None) -> None:
        self.earlier, self.later, self.seeds, self.best = earlier, seeds - 1 - seed, seeds, best
        self.bound = 1.0

    def started(self, label: str, done: int, total: int) -> None:
        self.total = total

    def scored(self, visit: int, task: str, scores: dict[str, float | None]) -> None:
        if self.best is None or scores["average"] is None or visit == self.total:
            return
        own = (visit * (scores["average"] + _RECOVERY) + self.total - visit) / self.total
        self.bound = (self.earlier + own + self.later) / self.seeds
        if self.bound < self.best:
            raise Hopeless


class _AlreadyLocked(JournalFileOpenLock):
    def acquire(self) -> bool:
        return True

    def release(self) -> None: ...
