"""Take a learner through its stream, and measure it on the way."""

import copy
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import cast

import torch
from torch import Tensor

from clbench.core.classification import Classification
from clbench.core.phase import Phase, Step, Trace
from clbench.engine.plan import Plan
from clbench.engine.work import Coroutine, PhaseCheckpoint
from clbench.runs.checkpoint import PhaseFile
from clbench.runs.history import History
from clbench.runs.learner import Learner, Watcher
from clbench.ui.progress import Progress

_STEPS_BETWEEN_LOGS = 20


class Evaluator(Watcher):
    def __init__(self, learner: Learner, progress: Progress, folder: Path, hash: str = "") -> None:
        self.folder, self.hash = folder, hash
        self.learner, self.run, self.progress = learner, learner.run, progress
        self.untrained = copy.deepcopy(self.run.model)
        self.history = History()
        self.displacement: dict[str, Tensor] = {}
        """How the latest phase moved each parameter."""
        self.log: Callable[[str, float, int], object] | None = None
        """Takes a name, a value and the number of steps so far."""
        self._fraction, self._steps = 0.0, 0
        self.pause_every = self.run.scenario.curve_every
        self._curve_seen = getattr(self.run.scenario, "curve_seen", False)

    def training(self, visits: int, after_visit: Callable[[], None]) -> Coroutine[None]:
        """Go on until `visits` are finished. The last row is always measured in full."""
        if self.run.visit and self.run.visit < visits and not self._is_due(self.run.visit):
            # An unbroken run would not have measured the row at which this one was stopped.
            self.history.keep_only(self.run.visit - 1, self.run.order[self.run.visit - 1])
        while self.run.visit < visits:
            self._steps = int(self.history.timing["steps"])
            self._score_ahead()
            self._fraction, self.displacement = 0.0, {}
            self.history.distances.append(0.0)
            with self.history.timed("train_seconds"):
                steps = yield from self.learner.learning(self)
            self.history.timing["steps"] += steps
            self.score_row(full=self.run.visit == visits or self._is_due(self.run.visit))
            self._score_classes(wanted=self.run.visit == visits)
            after_visit()

    def _score_classes(self, *, wanted: bool) -> None:
        tasks = self.run.tasks[: max(self.run.order[: self.run.visit]) + 1] if wanted else ()
        with self.history.timed("eval_seconds"):
            self.history.class_accuracy = list(map(self.learner.scorer.score_classes, tasks))

    def _is_due(self, visit: int) -> bool:
        return visit % self.run.scenario.full_row_every == 0

    def _score_ahead(self) -> None:
        """Score a new task just before it is learned, for forward transfer."""
        visit, task = self.run.visit, self.run.tasks[self.run.order[self.run.visit]]
        if task.index in self.run.order[:visit]:
            return
        with self.history.timed("eval_seconds"):
            baseline = self.learner.scorer.score(task, self.untrained)
            self.history.untrained[str(task.index)] = next(iter(baseline.values()))
            if visit:
                self.history.note(visit - 1, task.index, self.learner.scorer.score(task))

    def score_row(self, *, full: bool) -> None:
        visit, latest = self.run.visit - 1, self.run.order[self.run.visit - 1]
        main = {}
        with self.history.timed("eval_seconds"):
            indices = sorted(set(self.run.order[: visit + 1])) if full else [latest]
            row = self.learner.scorer.scores([self.run.tasks[index] for index in indices])
            for index, scores in zip(indices, row, strict=True):
                self.history.note(visit, index, scores)
                main[index] = next(iter(scores.values()))
        average = sum(main.values()) / len(main) if full else None
        summary = {"new": main[latest], "average": average}
        self.progress.scored(visit + 1, self.run.tasks[latest].name, summary)
        for name, score in summary.items():
            if self.log and score is not None:
                self.log(f"score/{name}", score, int(self.history.timing["steps"]))

    def planned(self, phase: Phase, plan: Plan) -> None:
        choices = dataclasses.asdict(plan)
        earlier = [entry for entry in self.history.engine if entry["phase"] == phase.name]
        if not earlier or earlier[-1]["choices"] != choices:
            entry = {"from_task": self.run.visit + 1, "phase": phase.name, "choices": choices}
            self.history.engine.append(entry)
        self.progress.planned(phase.name, plan)

    def phase_started(self, phase: Phase) -> None:
        self._phase, self._done = phase, 0
        if self._draws_curve(phase):
            curve = {"after_task": self.run.visit + 1, "phase": phase.name}
            self.history.curves.append(curve | {"steps": [], "scores": []})
            self._add_point(Step(self.run.model, phase, -1, self.run.generator("unused")))

    def phase_abandoned(self) -> None:
        phase = self._phase
        self.history.abandoned.append({"task": self.run.visit + 1, "phase": phase.name})
        if self._draws_curve(phase):
            self.history.curves.pop()
        self.progress.message(f"The {phase.name} phase diverged on {phase.task.name}; recovering.")

    def checkpoint(self, phase_number: int) -> PhaseCheckpoint | None:
        every = self.run.scenario.checkpoint_every
        if not every or not all(s.resumable for s in self.learner.strategies.values()):
            return None
        place = self.folder, self.hash, self.run.visit, phase_number
        return PhaseFile(*place, every, self.history.curves)

    def waited(self, seconds: float) -> None:
        self.history.timing["train_seconds"] -= seconds

    def phase_ended(self, phase: Phase, trace: Trace) -> None:
        if self._draws_curve(phase) and self.history.curves[-1]["steps"][-1] < trace.steps:
            self._add_point(
                Step(self.run.model, phase, trace.steps - 1, self.run.generator("unused"))
            )
        self.displacement = trace.displacement
        norms = [part.norm().double() for part in trace.displacement.values()]
        moved = float(torch.stack(norms).norm()) if norms else 0.0
        self.history.distances[-1] = math.hypot(self.history.distances[-1], moved)

    def stepped(self, step: Step) -> None:
        done = step.index + 1
        self._steps, self._done = self._steps + done - self._done, done
        if self.log and step.recent:
            for ago in range(
                done % _STEPS_BETWEEN_LOGS, len(step.recent.value), _STEPS_BETWEEN_LOGS
            )[::-1]:
                loss = step.recent.value[-1 - ago].item()
                self.log(f"loss/{step.phase.name}", loss, self._steps - ago)
        self._fraction = max(self._fraction, done / step.phase.steps)
        self.progress.advanced(self.run.visit + self._fraction)
        every = self.run.scenario.curve_every
        if self._draws_curve(step.phase) and (done % every == 0 or done == step.phase.steps):
            self._add_point(step)

    def _draws_curve(self, phase: Phase) -> bool:
        wanted = self._curve_seen or not phase.objective
        return bool(self.run.scenario.curve_every and phase.steps and wanted)

    def _add_point(self, step: Step) -> None:
        with self.history.timed("eval_seconds"):
            scores = self.learner.scorer.score(step.phase.task, step.model, step.phase.name)
            if self._curve_seen:
                self.history.curves[-1].setdefault("seen", []).append(self._pooled_so_far())
        self.history.curves[-1]["steps"].append(step.index + 1)
        self.history.curves[-1]["scores"].append(next(iter(scores.values())))

    def _pooled_so_far(self) -> float:
        run = self.run
        tasks = [run.tasks[index] for index in sorted(set(run.order[: run.visit + 1]))]
        scores = [next(iter(own.values())) for own in self.learner.scorer.scores(tasks)]
        return fmean(scores, [len(cast(Classification, task).scored) for task in tasks])
