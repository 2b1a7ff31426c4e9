"""One run on disk: its identity, and reusing, resuming or starting it."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from typing import Any

from clbench import results
from clbench.config.spec import Spec, prefix_of
from clbench.core.source import source_digest
from clbench.core.streams import Streams
from clbench.engine.driver import alone
from clbench.engine.work import Course
from clbench.errors import ClbenchError, Diverged
from clbench.files import path_safe
from clbench.locks import locked
from clbench.results import Result
from clbench.runs import checkpoint
from clbench.runs.demand import Demand, demand_of
from clbench.runs.evaluator import Evaluator
from clbench.runs.execution import Execution, cores
from clbench.runs.history import History
from clbench.runs.learner import Learner, Watcher
from clbench.runs.memory import explained_exhaustion
from clbench.runs.record import describe
from clbench.ui.progress import Progress

LOCK = ".lock"


def folder_stem(spec: Spec) -> str:
    """Return a run's folder name without its hash, which takes the data to work out."""
    strategies = "+".join(sorted(map(prefix_of, spec.strategies)))
    return f"{path_safe(prefix_of(spec.scenario_name))}_{path_safe(strategies)}_seed{spec.seed}"


class Job:
    """Making one reads the scenario's data, which is part of the run's identity."""

    def __init__(self, spec: Spec, execution: Execution) -> None:
        self.spec, self.execution = spec, execution
        streams = Streams(spec.seed, execution.device)
        with streams.globally("curriculum"), explained_exhaustion(spec.label):
            self.curriculum = spec.scenario.curriculum(streams, execution.data_dir)
        available = len(self.curriculum.order)
        self.visits = min(spec.tasks or available, available)
        self.resumable = all(strategy.resumable for strategy in spec.strategies.values())
        self.sources = {"scenario": source_digest(type(spec.scenario))} | {
            name: source_digest(type(spec.strategies[name])) for name in sorted(spec.strategies)
        }
        identity = [spec.scenario_name, spec.seed, spec.identifying(), self.sources]
        text = json.dumps([*identity, self.curriculum.fingerprint], sort_keys=True)
        self.hash = hashlib.sha256(text.encode()).hexdigest()[:12]
        self.folder = execution.out / f"{folder_stem(spec)}_{self.hash}"

    def begun(self) -> Result | None:
        """Return whatever the folder holds."""
        return results.read(self.folder) if (self.folder / "run.json").exists() else None

    def stored(self) -> Result | None:
        """Return the result if the folder already holds all that was asked for."""
        result = self.begun()
        if not result or result.visits < self.visits or not (self.folder / "matrix.csv").exists():
            return None
        if result.visits == self.visits and not result.complete:
            return None
        shorter = result.first(self.visits)
        kept = self.folder / checkpoint.model_name(self.visits)
        if self.execution.keep_model and not kept.exists():
            if shorter is result:
                return None
            raise ClbenchError(
                f"{self.folder} is past task {self.visits}. For that model, use another --out."
            )
        if shorter.metrics["average_accuracy"] is None:
            raise ClbenchError(
                f"{self.folder} is past task {self.visits}, and has no full row there. Ask for a "
                f"multiple of {self.spec.scenario.full_row_every} tasks, or use another --out."
            )
        return shorter

    def rehearse(self) -> Learner:
        """Try a few steps and a checkpoint on a throwaway learner, so that faults show at once."""
        with explained_exhaustion(self.spec.label):
            learner = Learner(self.spec, self.curriculum, self.execution, rehearsal=True)
            self.demand = demand_of(learner)
            if not any(strategy.overrides("learn") for strategy in learner.strategies.values()):
                # Divergence is the run's own result, to be recorded with it.
                with suppress(Diverged):
                    learner.learn(Watcher())
            if self.resumable:
                saved = learner.save()
                learner = Learner(self.spec, self.curriculum, self.execution)
                learner.restore(saved)
        return learner

    @cached_property
    def demand(self) -> Demand:
        return demand_of(Learner(self.spec, self.curriculum, self.execution, rehearsal=True))

    def threads_so_far(self) -> int | None:
        """A run that has begun keeps its threads, because they can change its rounding."""
        begun = self.begun()
        return min(begun.record["executions"][-1]["threads"], cores()) if begun else None

    def threads_alone(self) -> int:
        chosen = self.execution.threads or self.threads_so_far()
        return chosen or (1 if cores() == 1 or self.demand.small else cores())

    def execute(self, progress: Progress) -> Result:
        with dataclasses.replace(self.execution, threads=self.threads_alone()).applied():
            return alone(self.course(progress))

    def course(self, progress: Progress) -> Course[Result]:
        if result := self.stored():
            progress.message(f"{self.spec.label}: already done, in {self.folder}")
            return result
        with self.lock(progress), explained_exhaustion(self.spec.label):
            return self.stored() or (yield from self._training(progress))

    def lock(self, progress: Progress) -> AbstractContextManager[None]:
        waiting = f"{self.spec.label}: waiting for another process that runs it"
        return locked(self.folder / LOCK, lambda: progress.message(waiting))

    def _training(self, progress: Progress) -> Course[Result]:
        evaluator = self._resumed_evaluator(progress)
        run = evaluator.run
        # Without a checkpoint, stored rows are trained again. They stay until then.
        stored_visits = begun.visits if (begun := self.begun()) else 0

        def record_progress() -> None:
            if run.visit >= stored_visits:
                self._write(evaluator, "running")

        def after_visit() -> None:
            if self.resumable and run.visit < len(run.order):
                self._save(checkpoint.NAME, evaluator)
                checkpoint.remove_phase_files(self.folder)
            if run.visit < self.visits:
                record_progress()

        progress.started(self.spec.label, min(run.visit, self.visits), self.visits)
        try:
            record_progress()
            if run.visit == self.visits:
                evaluator.score_row(full=True)
            with self._logging(evaluator):
                yield from evaluator.training(self.visits, after_visit)
            if self.execution.keep_model:
                name = checkpoint.model_name(run.visit)
                self._save(name, evaluator, displacement=evaluator.displacement)
        except BaseException as error:
            failed = isinstance(error, Exception)
            with suppress(ClbenchError):
                self._mark("failed" if failed else "interrupted", str(error) if failed else None)
            raise
        finally:
            progress.stopped()
        result = self._write(evaluator, "finished" if run.visit == len(run.order) else "stopped")
        if result.status == "finished":
            (self.folder / checkpoint.NAME).unlink(missing_ok=True)
            checkpoint.remove_phase_files(self.folder)
        return result.first(self.visits)

    def _resumed_evaluator(self, progress: Progress) -> Evaluator:
        evaluator = Evaluator(
            Learner(self.spec, self.curriculum, self.execution), progress, self.folder
        )
        if (self.folder / checkpoint.NAME).exists():
            snapshot, history = checkpoint.read(self.folder / checkpoint.NAME)
            evaluator.learner.restore(snapshot)
            evaluator.history = History(**history)
        if self.execution.describe() not in evaluator.history.executions:
            evaluator.history.executions.append(self.execution.describe())
        return evaluator

    def _save(self, name: str, evaluator: Evaluator, **extra: Any) -> None:
        history = dataclasses.asdict(evaluator.history)
        checkpoint.write(self.folder / name, evaluator.learner.save(**extra), history)

    @contextmanager
    def _logging(self, evaluator: Evaluator) -> Iterator[None]:
        if not self.execution.tensorboard:
            yield
            return
        from torch.utils.tensorboard import SummaryWriter

        resumed_at = int(evaluator.history.timing["steps"]) + 1
        with SummaryWriter(self.folder / "tensorboard", purge_step=resumed_at) as writer:
            evaluator.log = writer.add_scalar
            yield

    def _mark(self, status: str, error: str | None) -> None:
        """Change only the status: the task under way may be half measured."""
        record = results.read(self.folder).record
        if record["status"] == "running":
            results.write(self.folder, record | {"status": status, "error": error}, {})

    def _write(self, evaluator: Evaluator, status: str) -> Result:
        identity = {"hash": self.hash, "data": self.curriculum.fingerprint, "sources": self.sources}
        identity["departures"] = list(self.curriculum.departures)
        return results.write(self.folder, *describe(evaluator, status, identity))
