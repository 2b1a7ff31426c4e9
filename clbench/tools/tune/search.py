"""One search: a scenario, a combination and a space. Trials are stored runs, and so it resumes."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from clbench.config.spec import Resolver, Spec
from clbench.errors import Diverged, Refused
from clbench.files import write_atomically
from clbench.limits import require_runs
from clbench.locks import locked
from clbench.results import Result
from clbench.runs import checkpoint
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.launch import launch
from clbench.tools.report.quantities import quantities
from clbench.tools.tune import space
from clbench.tools.tune.pruning import Hopeless, Pruner
from clbench.tools.tune.space import Axis, Point
from clbench.ui.progress import ConsoleProgress, Progress
from clbench.ui.tables import pairs

_RANDOM_TRIALS = 5


@dataclass(frozen=True)
class Budget:
    """What every search of one call gets alike."""

    seeds: int
    tasks: int | None
    sampled: int | None
    """How many trials TPE draws; None for the grid and its midpoint."""
    prune: bool
    choices: dict[str, Any]
    """The arguments of `Execution.choose`."""
    jobs: int | None
    quiet: bool


@dataclass(frozen=True)
class Trial:
    point: Point
    state: str
    """One of complete, diverged, refused and pruned."""
    score: float | None = None


class Search:
    def __init__(
        self, pair: Resolver, fixed: Mapping[str, Any], axes: Mapping[str, Axis], budget: Budget
    ) -> None:
        self.pair, self.fixed, self.axes, self.budget = pair, fixed, axes, budget
        points = budget.sampled or math.prod(len(axis.values) for axis in axes.values())
        require_runs(points * budget.seeds)
        self.execution = Execution.choose(**budget.choices)
        job = Job(self.spec(space.middle(axes), 0), self.execution)
        job.rehearse()
        self.scenario, self.strategy = job.spec.scenario_name, job.spec.strategy_name
        tasks, order = job.curriculum.tasks, job.curriculum.order
        self.shortened = job.visits if job.visits < len(order) else None
        # Pruning assumes scores of at most one, and no revisits.
        self.prune = budget.prune and len(order) == len(tasks) and not tasks[0].rewarded
        identity = [job.hash, job.visits, budget.seeds, axes, bool(budget.sampled), self.prune]
        name = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
        self.log = self.execution.out / f"search-{name}.log"
        self.trials: list[Trial] = []

    def spec(self, point: Point, seed: int) -> Spec:
        given = {**self.fixed, **point, "score_on": "validation"}
        return self.pair.resolve(given, seed, self.budget.tasks)

    def run(self) -> None:
        with locked(self.log.with_name(f".{self.log.stem}.lock")):
            self.logged = self._read_log()
            if self.budget.sampled and self.axes:
                self._sample(self.budget.sampled)
            else:
                self._try(points := space.grid(self.axes))
                scored = [(t.point, t.score) for t in self.trials if t.score is not None]
                self._try([p for p in space.midpoints(self.axes, scored) if p not in points])

    def _read_log(self) -> dict[str, dict[str, Any]]:
        """The log only spares repeating what diverged or was pruned, so any line may be lost."""
        found = {}
        for line in self.log.read_bytes().splitlines() if self.log.exists() else ():
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                found[entry["point"]] = {key: entry[key] for key in ("point", "state", "score")}
        return found

    def _sample(self, trials: int) -> None:
        """Each draw is seeded, so a search that resumes draws again what it has already scored."""
        import optuna
        from optuna.trial import TrialState

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(direction="maximize")
        for number in range(trials):
            study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=number)
            asked = study.ask()
            self._try([{name: axis.suggest(asked, name) for name, axis in self.axes.items()}])
            # TPE learns nothing from a failed trial, and would go on drawing values that diverge.
            score = self.trials[-1].score
            study.tell(asked, score, TrialState.PRUNED if score is None else TrialState.COMPLETE)

    def _try(self, points: Sequence[Point]) -> None:
        ready = {} if self.prune else self._launch([p for p in points if not self._given_up(p)])
        for point in points:
            trial = self._given_up(point) or self._trial(point, ready)
            self.trials.append(trial)
            entry = {"point": pairs(point), "state": trial.state, "score": trial.score}
            if self.logged.get(pairs(point)) != entry:
                self.logged[pairs(point)] = entry
                lines = (json.dumps(own) + "\n" for own in self.logged.values())
                write_atomically(self.log, "".join(lines))
            if not self.budget.quiet:
                outcome = trial.state if trial.score is None else f"{trial.score:.4f}"
                label = f"{self.scenario} {self.strategy} {pairs(point)}".strip()
                ConsoleProgress().message(f"{label}: {outcome}")

    def _given_up(self, point: Point) -> Trial | None:
        state = self.logged.get(pairs(point), {}).get("state")
        return Trial(point, state) if state in ("diverged", "pruned") else None

    def _launch(self, points: Sequence[Point]) -> dict[object, Result]:
        """Train side by side. Whatever fails here, `_trial` tries alone, and so learns why."""
        with suppress(Refused):
            specs = [self.spec(p, seed) for p in points for seed in range(self.budget.seeds)]
            if len(specs) > 1:
                budget = self.budget
                ended = launch(specs, budget.choices, budget.jobs, quiet=budget.quiet)
                return {(o.spec.key, o.spec.seed): o.result for o in ended if o.result}
        return {}

    def _trial(self, point: Point, ready: Mapping[object, Result]) -> Trial:
        """Any other error ends the search: a full disk mustn't pass for a bad value."""
        best = max((t.score for t in self.trials if t.score is not None), default=None)
        scores: list[float] = []
        try:
            for seed in range(self.budget.seeds):
                spec = self.spec(point, seed)
                watcher = Progress()
                if self.prune and best is not None:
                    watcher = Pruner(scores, self.budget.seeds, best)
                scores.append(_objective(ready.get((spec.key, seed)) or self._train(spec, watcher)))
        except Hopeless:
            return Trial(point, "pruned")
        except Diverged:
            return Trial(point, "diverged")
        except Refused:
            return Trial(point, "refused")
        return Trial(point, "complete", fmean(scores))

    def _train(self, spec: Spec, watcher: Progress) -> Result:
        job = Job(spec, self.execution)
        try:
            return job.execute(watcher)
        except Hopeless:
            (job.folder / checkpoint.NAME).unlink(missing_ok=True)
            raise


def _objective(result: Result) -> float:
    """Returns are averaged on a log-like scale, so that no one game's size picks the winner."""
    if result.in_percent:
        return result.metrics[quantities(result)[0].name] or 0.0
    return float(np.arcsinh(result.matrix.iloc[-1].dropna().to_numpy()).mean())
