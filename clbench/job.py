"""One run on disk: its identity, and reusing, resuming or starting it."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import filelock
import numpy as np

from clbench import checkpoint, results
from clbench.engine.process import tuned_process
from clbench.errors import ClbenchError, Diverged
from clbench.execution import Execution
from clbench.files import unwritable
from clbench.history import History
from clbench.learner import Learner, Watcher
from clbench.memory import explained_exhaustion
from clbench.metrics import NAMES
from clbench.results import Result
from clbench.source import source_digest
from clbench.spec import Spec, prefix_of
from clbench.streams import Streams
from clbench.trainer import Progress, Trainer

_LONGEST_NAME = 60


class Job:
    """Making one reads the scenario's data, which is part of the run's identity."""

    def __init__(self, spec: Spec, execution: Execution) -> None:
        self.spec, self.execution = spec, execution
        streams = Streams(spec.seed, execution.device)
        with streams.globally("curriculum"):
            self.curriculum = spec.scenario.curriculum(streams, execution.data_dir)
        available = len(self.curriculum.order)
        self.visits = min(spec.tasks or available, available)
        self.resumable = all(strategy.resumable for strategy in spec.strategies.values())
        self.sources = {"scenario": source_digest(type(spec.scenario))} | {
            name: source_digest(type(spec.strategies[name])) for name in sorted(spec.strategies)
        }
        identity = [spec.scenario_name, spec.seed, spec.config("identity"), self.sources]
        text = json.dumps([*identity, self.curriculum.fingerprint], sort_keys=True)
        self.hash = hashlib.sha256(text.encode()).hexdigest()[:12]
        strategies = "+".join(sorted(map(prefix_of, spec.strategies)))
        names = [_path_safe(prefix_of(spec.scenario_name)), _path_safe(strategies)]
        self.folder = execution.out / "_".join([*names, f"seed{spec.seed}", self.hash])

    def stored(self) -> Result | None:
        """Return the result if the folder already holds all that was asked for."""
        if not (self.folder / "run.json").exists():
            return None
        result = results.read(self.folder)
        if result.visits < self.visits or not (self.folder / "matrix.csv").exists():
            return None
        if result.visits == self.visits and result.metrics["average_accuracy"] is None:
            return None
        shorter = result.first(self.visits)
        if shorter.metrics["average_accuracy"] is None:
            raise ClbenchError(
                f"{self.folder} has gone past task {self.visits} without a full row there. Ask "
                f"for a multiple of {self.spec.scenario.full_row_every} tasks, or use another --out."
            )
        return shorter

    def rehearse(self) -> None:
        """Try a few steps and a checkpoint on a throwaway learner, so that faults show at once."""
        with explained_exhaustion(self.spec.label):
            learner = Learner(self.spec, self.curriculum, self.execution, rehearsal=True)
            if not any(strategy.overrides("learn") for strategy in learner.strategies.values()):
                # Divergence is the run's own result, to be recorded with it.
                with suppress(Diverged):
                    learner.learn(Watcher())
            if self.resumable:
                saved = learner.save()
                del learner
                Learner(self.spec, self.curriculum, self.execution).restore(saved)

    def execute(self, progress: Progress) -> Result:
        if result := self.stored():
            progress.message(f"{self.spec.label}: already done, in {self.folder}")
            return result
        with self._lock(progress), explained_exhaustion(self.spec.label):
            if result := self.stored():
                return result
            if self.execution.engine == "reference":
                return self._train(progress)
            with tuned_process():
                return self._train(progress)

    @contextmanager
    def _lock(self, progress: Progress) -> Iterator[None]:
        lock = filelock.FileLock(self.folder / ".lock")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                progress.message(f"{self.spec.label}: waiting for another process that runs it")
                lock.acquire()
        except OSError as error:
            raise unwritable(self.folder, error) from None
        try:
            yield
        finally:
            lock.release()

    def _train(self, progress: Progress) -> Result:
        trainer = Trainer(Learner(self.spec, self.curriculum, self.execution), progress)
        run, saved_at = trainer.run, self.folder / checkpoint.NAME
        if saved_at.exists():
            snapshot, history = checkpoint.read(saved_at)
            trainer.learner.restore(snapshot)
            trainer.history = History(**history)
            del snapshot
        if self.execution.describe() not in trainer.history.executions:
            trainer.history.executions.append(self.execution.describe())

        def save() -> None:
            if self.resumable and run.visit < len(run.order):
                state = dataclasses.asdict(trainer.history)
                checkpoint.write(saved_at, trainer.learner.save(), state)
            if run.visit < self.visits:
                self._write(trainer, "running")

        progress.started(self.spec.label, min(run.visit, self.visits), self.visits)
        try:
            self._write(trainer, "running")
            if run.visit == self.visits:
                trainer.score_row(full=True)
            trainer.train(self.visits, save)
        except BaseException as error:
            failed = isinstance(error, Exception)
            with suppress(ClbenchError):
                self._mark("failed" if failed else "interrupted", str(error) if failed else None)
            raise
        finally:
            progress.stopped()
        result = self._write(trainer, "finished" if run.visit == len(run.order) else "stopped")
        if result.status == "finished":
            saved_at.unlink(missing_ok=True)
        return result.first(self.visits)

    def _mark(self, status: str, error: str | None) -> None:
        """Change only the status: the task under way may be half measured."""
        record = results.read(self.folder).record
        results.write(self.folder, record | {"status": status, "error": error}, {})

    def _write(self, trainer: Trainer, status: str) -> Result:
        spec, history, run = self.spec, trainer.history, trainer.run
        order = list(run.order[: run.visit])
        tasks = run.tasks[: max(order, default=-1) + 1]
        matrices = history.matrices(order) or {"accuracy": np.empty((0, 0))}
        strategies = spec.strategies.values()
        record: dict[str, Any] = {
            "format": results.FORMAT,
            "scenario": spec.scenario_name,
            "strategy": spec.strategy_name,
            "seed": spec.seed,
            "status": status,
            "error": None,
            "setting": spec.scenario.setting,
            "metrics": dict.fromkeys(NAMES),
            "timing": dict(history.timing),
            "config": spec.config(),
            "protocol": sorted(spec.config("protocol")),
            "tuning": spec.tuning,
            "departures": spec.scenario.departures(),
            "uses_task_ids": any(s.needs_task_ids for s in strategies) or any(run.model.heads),
            "sees_all_tasks": any(s.sees_all_tasks for s in strategies),
            "resumable": self.resumable,
            "parameters": sum(parameter.numel() for parameter in run.model.parameters()),
            "strategy_bytes": trainer.learner.kept_bytes(),
            "hash": self.hash,
            "data": self.curriculum.fingerprint,
            "sources": self.sources,
            "executions": history.executions,
            "engine": history.engine,
            "measures": list(matrices),
            "stream_length": len(run.order),
            "tasks": [task.name for task in tasks],
            "order": order,
            "untrained": [history.untrained.get(str(task.index)) for task in tasks],
            "curves": history.curves,
        }
        if order:
            record["metrics"] = results.summarise(matrices, record)
        return results.write(self.folder, record, matrices)


def _path_safe(name: str) -> str:
    return re.sub(r"[^\w+-]+", "-", name, flags=re.ASCII)[:_LONGEST_NAME]
