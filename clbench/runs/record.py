"""What goes into `run.json`. docs/results.md explains each key."""

from datetime import UTC, datetime
from typing import Any

import numpy as np

from clbench import results
from clbench.core.classification import Classification
from clbench.core.task import Task
from clbench.results.metrics import NAMES
from clbench.results.schema import FORMAT
from clbench.runs.evaluator import Evaluator
from clbench.runs.measures import units


def describe(
    evaluator: Evaluator, visits: int, status: str, identity: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the record of the first `visits`, and their matrix for each measure."""
    spec, history, run = evaluator.learner.spec, evaluator.history, evaluator.run
    order = list(run.order[:visits])
    tasks = run.tasks[: max(order, default=-1) + 1]
    matrices = history.matrices(order) or {"accuracy": np.empty((0, 0))}
    strategies, config = spec.strategies.values(), spec.config()
    network = run.model.network
    takes_ids = any(s.needs_task_ids for s in strategies) or any(run.model.heads)
    record: dict[str, Any] = {
        "format": FORMAT,
        "scenario": spec.scenario_name,
        "strategy": spec.strategy_name,
        "seed": spec.seed,
        "status": status,
        "date": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "error": None,
        "setting": spec.scenario.setting,
        "metrics": dict.fromkeys(NAMES),
        "timing": dict(history.timing),
        "config": config,
        "protocol": sorted(spec.config("protocol")),
        "tuning": spec.tuning_on(len(run.order)),
        "uses_task_ids": spec.scenario.setting == "task" and takes_ids,
        "sees_all_tasks": any(s.sees_all_tasks for s in strategies),
        "resumable": all(s.resumable for s in strategies),
        "parameters": sum(parameter.numel() for parameter in run.model.parameters()),
        "trained_parameters": sum(p.numel() for p in run.model.parameters() if p.requires_grad),
        "network_bytes": sum(t.nbytes for t in (*network.parameters(), *network.buffers())),
        "strategy_bytes": evaluator.learner.kept_bytes(),
        **identity,
        "executions": history.executions,
        "engine": history.engine,
        "measures": list(matrices),
        "stream_length": len(run.order),
        "tasks": [task.name for task in tasks],
        "order": order,
        "untrained": [history.untrained.get(str(task.index)) for task in tasks],
        "curves": [curve for curve in history.curves if curve["after_task"] <= visits],
    }
    if unhashed := config.keys() - spec.config("identity").keys():
        record["unhashed"] = sorted(unhashed)
    if any(isinstance(task, Classification) for task in tasks):
        record["classes"] = list(map(_classes, tasks))
    if any(history.class_accuracy) and visits == run.visit:
        record["class_accuracy"] = history.class_accuracy
    if declared := units(spec.scenario):
        record["units"] = declared
    if history.abandoned:
        record["abandoned"] = history.abandoned
    if frames := run.tasks[0].frames_per_step:
        record["frames_per_step"] = frames
    if order:
        record["metrics"] = results.summarise(matrices, record)
    return record, matrices


def _classes(task: Task) -> dict[str, Any]:
    if not isinstance(task, Classification):
        return {}
    first = task.head.start if task.head else 0
    outputs = {str(first + label): name for label, name in task.classes.items()}
    return {"outputs": outputs, "train": len(task.train), "scored": len(task.scored)}
