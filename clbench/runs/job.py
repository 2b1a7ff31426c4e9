"""One run on disk: its identity, and reusing, resuming or starting it."""

import dataclasses
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from clbench import results
from clbench.config.identity.code import running
from clbench.config.spec import Spec
from clbench.core.streams import Streams
from clbench.engine.driver import alone
from clbench.engine.work import Coroutine
from clbench.errors import ClbenchError, Diverged
from clbench.locks import locked
from clbench.results import Result
from clbench.runs import checkpoint
from clbench.runs.demand import Demand, demand_of
from clbench.runs.evaluator import Evaluator
from clbench.runs.execution import Execution, cores
from clbench.runs.learner import Learner, Watcher
from clbench.runs.memory import explained_exhaustion
from clbench.runs.place import Place
from clbench.runs.record import describe
from clbench.ui.progress import Progress

LOCK = ".lock"


class Job:
    """Making one reads the scenario's data, which is part of the run's identity."""

    def __init__(self, spec: Spec, execution: Execution) -> None:
        self.spec, self.execution = spec, execution
        streams, self.sources = Streams(spec.seed, execution.device), spec.sources()
        with streams.globally("curriculum"), self._plugins_at_work():
            self.curriculum = spec.scenario.curriculum(streams, execution.data_dir)
        available = len(self.curriculum.order)
        self.visits = min(spec.tasks or available, available)
        self.resumable = all(strategy.resumable for strategy in spec.strategies.values())
        out = spec.folder.parent if spec.folder else execution.out
        self.place = afresh = Place(spec, self.sources, self.curriculum.fingerprint, out)
        if spec.folder:
            self.place = afresh.taking_over(results.read(spec.folder))
            retrains = not checkpoint.exists_in(spec.folder) and not self.stored()
            if retrains and (self.place.changes or self.place.resumed):
                self.place = afresh  # Training it again in place would lose what other code made.

    @property
    def folder(self) -> Path:
        return self.place.folder

    @property
    def hash(self) -> str:
        return self.place.hash

    @contextmanager
    def _plugins_at_work(self) -> Iterator[None]:
        with running(self.sources.watches), explained_exhaustion(self.spec.label):
            yield

    def begun(self) -> Result | None:
        """Return whatever the folder holds."""
        if not (path := self.folder / "run.json").exists():
            return None
        if (result := results.read(self.folder)).record["hash"] != self.hash:
            raise results.Damaged.file(path, "it is another run's")
        return result

    def stored(self) -> Result | None:
        """Return the result if the folder already holds all that was asked for."""
        result = self.begun()
        if not result or result.visits < self.visits or not all(map(Path.exists, result.files)):
            return None
        if result.visits == self.visits and not result.complete:
            return None
        result.check()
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
        with self._plugins_at_work():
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
        with self._plugins_at_work():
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

    def course(self, progress: Progress) -> Coroutine[Result]:
        if result := self.stored():
            progress.message(f"{self.spec.label}: already done, in {self.folder}")
            return result
        with self.lock(progress), self._plugins_at_work():
            return self.stored() or (yield from self._training(progress))

    def lock(self, progress: Progress) -> AbstractContextManager[None]:
        waiting = f"{self.spec.label}: waiting for another process that runs it"
        return locked(self.folder / LOCK, lambda: progress.message(waiting))

    def _training(self, progress: Progress) -> Coroutine[Result]:
        evaluator = self._resumed_evaluator(self.begun(), progress)
        run = evaluator.run
        # Without a checkpoint, stored rows are trained again. They stay until then.
        recorded, finished = begun.visits if (begun := self.begun()) else 0, run.visit

        def record_progress() -> None:
            nonlocal recorded
            if finished >= recorded:
                recorded = self._write(evaluator, finished, "running").visits

        def after_visit() -> None:
            nonlocal finished
            finished = run.visit
            if finished == self.visits or self.spec.scenario.checkpoint_every or pace.due():
                with pace.saving():
                    if self.resumable and finished < len(run.order):
                        self._save(checkpoint.NAME, evaluator)
                        checkpoint.remove_phase_files(self.folder)
                    if finished < self.visits:
                        record_progress()

        progress.started(self.spec.label, min(run.visit, self.visits), self.visits)
        try:
            record_progress()
            if run.visit >= self.visits:
                evaluator.score_row(full=True)
            with self._logging(evaluator), checkpoint.Pace() as pace:
                yield from evaluator.training(self.visits, after_visit)
            if self.execution.keep_model:
                name = checkpoint.model_name(run.visit)
                self._save(name, evaluator, displacement=evaluator.displacement)
        except BaseException as error:
            with suppress(Exception):
                if finished > recorded:
                    record_progress()
            with suppress(ClbenchError):
                self._mark(error)
            raise
        finally:
            progress.stopped()
        status = "finished" if run.visit == len(run.order) else "stopped"
        result = self._write(evaluator, run.visit, status)
        if status == "finished":
            (self.folder / checkpoint.NAME).unlink(missing_ok=True)
            checkpoint.remove_phase_files(self.folder)
        return result.first(self.visits)

    def _resumed_evaluator(self, begun: Result | None, progress: Progress) -> Evaluator:
        learner = Learner(self.spec, self.curriculum, self.execution)
        evaluator = Evaluator(learner, progress, self.folder, self.hash)
        if (path := self.folder / checkpoint.NAME).exists():
            untrained = begun.record["untrained"] if begun else ()
            snapshot, evaluator.history = checkpoint.read(path, self.hash, untrained)
            with checkpoint.fitting(path):
                learner.restore(snapshot)
        if self.execution.describe() not in evaluator.history.executions:
            evaluator.history.executions.append(self.execution.describe())
        if begun and self.place.changes:
            # This is on record before today's code writes anything else.
            self.place = self.place.going_on_from(begun, learner.run.visit)
            self._write(evaluator, learner.run.visit, "running")
        for line in self.place.news(begun):
            progress.message(f"{self.spec.label}: {line}")
        return evaluator

    def _save(self, name: str, evaluator: Evaluator, **extra: Any) -> None:
        saved = evaluator.learner.save(**extra)
        checkpoint.write(self.folder / name, saved, evaluator.history, self.hash)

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

    def _mark(self, error: BaseException) -> None:
        """Change only the status: the task under way may be half measured."""
        record, failed = results.read(self.folder).record, isinstance(error, Exception)
        ended = {"status": "failed", "error": str(error)} if failed else {"status": "interrupted"}
        if record["status"] == "running":
            results.write(self.folder, record | ended, {})

    def _write(self, evaluator: Evaluator, visits: int, status: str) -> Result:
        own = {"departures": list(self.curriculum.departures), "planned": self.visits}
        described = describe(evaluator, visits, status, self.place.described() | own)
        return results.write(self.folder, *described)
