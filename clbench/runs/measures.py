"""Take the measures that a scenario's `measures` adds to each task's own."""

import math
from collections.abc import Collection
from typing import Any

import torch

from clbench.config.plugins import import_named
from clbench.core.classification import Classification
from clbench.core.measures import Measure
from clbench.core.scenario import Scenario
from clbench.core.task import Predict, Task
from clbench.errors import ClbenchError, Refused


def _functions(scenario: Scenario) -> dict[str, Measure]:
    found = {}
    for given in scenario.measures:
        if isinstance(given, str) and ":" not in given:
            raise ClbenchError(f"Name a measure as module:function, and not as {given!r}.")
        function = import_named(given) if isinstance(given, str) else given
        name = getattr(function, "__name__", given)
        if not hasattr(function, "unit"):
            raise ClbenchError(f"Put @clbench.measure(percent=True or False) above {name}.")
        if name in found:
            raise ClbenchError(f"Two measures are named {name}.")
        found[str(name)] = function
    return found


def units(scenario: Scenario) -> dict[str, Any]:
    return {name: vars(function)["unit"] for name, function in _functions(scenario).items()}


def further_scores(
    scenario: Scenario, task: Task, predict: Predict, taken: Collection[str]
) -> dict[str, float]:
    """`taken` are the names of the task's own measures. What isn't finite counts as unmeasured."""
    if not (functions := _functions(scenario)):
        return {}
    if not isinstance(task, Classification):
        raise Refused(f"`measures` is for classification. For {task.name}, extend Task.score.")
    parts = [(predict(batch.x), batch.y) for batch in task.scored_batches()]
    outputs, labels = map(torch.cat, zip(*parts, strict=True))
    found = {}
    for name, function in functions.items():
        if name in taken:
            raise ClbenchError(f"{task.name} already has a measure named {name}.")
        value = torch.as_tensor(function(outputs.clone(), labels.clone()), dtype=torch.float64)
        if value.numel() != 1:
            raise ClbenchError(f"{name} must return one number, and not {value.numel():,}.")
        found[name] = float(value) if value.isfinite() else math.nan
    return found
