"""Runs as a DataFrame, for whatever a report doesn't show."""

import warnings

import pandas as pd

from clbench.results import Result
from clbench.tools.report.summary import costs_of
from clbench.tools.stored_runs import RunsLike, gather


def table(runs: RunsLike = "results/runs") -> pd.DataFrame:
    """Return a row for each run: its metrics, its costs, its settings and where it is from.

    `runs` are folders or results. Accuracies are fractions, and settings have their `--set` names.
    A run that hasn't ended as asked has no metrics here, so that they can't enter a mean.
    """
    results, unread = gather(runs)
    for reason in unread:
        warnings.warn(reason, stacklevel=2)
    parts = [pd.DataFrame(map(part, results)) for part in (_names, _metrics, _costs, _settings)]
    whole = pd.concat([*parts, pd.DataFrame(map(_origin, results))], axis=1)
    return whole.loc[:, ~whole.columns.duplicated()]


def _names(run: Result) -> dict[str, object]:
    names = {key: run.record[key] for key in ("scenario", "strategy", "seed", "status")}
    return names | {"tasks": run.visits}


def _metrics(run: Result) -> dict[str, float]:
    known = run.metrics if run.complete else dict.fromkeys(run.metrics)
    return {name: float("nan") if value is None else value for name, value in known.items()}


def _costs(run: Result) -> dict[str, object]:
    """`steps` is also a setting, which counts those of one task."""
    return {"total_steps" if key == "steps" else key: v for key, v in costs_of(run).items()}


def _settings(run: Result) -> dict[str, object]:
    return run.config


def _origin(run: Result) -> dict[str, object]:
    found = {key: run.record[key] for key in ("tuning", "error", "hash")}
    return found | {"date": run.date, "numerics": run.numerics, "folder": str(run.folder)}
