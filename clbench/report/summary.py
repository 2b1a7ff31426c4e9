"""A report's numbers, as tables of text and as tidy rows."""

from collections.abc import Sequence
from statistics import fmean

import pandas as pd

from clbench.errors import unknown
from clbench.published import comparable
from clbench.report.groups import Comparison, Estimate, Method
from clbench.results import Result, as_text
from clbench.spec import components
from clbench.tables import Table, metric_heading

_COSTS = ("parameters", "strategy_bytes", "uses_task_ids")
_WORDS = ("strategy", "settings", "minus", "task ids", "run", "status", "error")


def tables(
    comparisons: Sequence[Comparison], results: Sequence[Result], baseline: str | None
) -> list[Table]:
    if baseline and not any(components(run.strategy) == components(baseline) for run in results):
        raise unknown("baseline", baseline, {run.strategy for run in results})
    found = []
    for comparison in comparisons:
        found += [_scores(comparison), _differences(comparison, baseline), _costs(comparison)]
    unfinished = [
        {
            "run": run.folder.name,
            "status": run.status,
            "tasks": str(run.visits),
            "error": run.record["error"] or "",
        }
        for run in results
        if not run.complete
    ]
    found.append(Table("Runs that are left out", unfinished, _WORDS))
    return [table for table in found if table.rows]


def _name(method: Method) -> dict[str, str]:
    return {"strategy": method.first.strategy, "settings": method.settings}


def _cell(estimate: Estimate | None, scale: float) -> str:
    if estimate is None:
        return ""
    error = estimate.standard_error
    return f"{scale * estimate.mean:.2f}" + ("" if error is None else f" ± {scale * error:.2f}")


def _scores(comparison: Comparison) -> Table:
    rows, scale = [], 100 if comparison.first.in_percent else 1
    for method in comparison.methods:
        row = _name(method) | {"n": str(len(method.runs))}
        for metric in method.first.metrics:
            row[metric_heading(metric)] = _cell(method.estimate(metric), scale)
        published = [r for r in comparable(method.first) if r.after_tasks == method.first.visits]
        rows.append(row | {"published": str(published[0].percent) if published else ""})
    unit = "Percent" if scale == 100 else f"Units of {comparison.first.record['measures'][0]}"
    notes = [f"{unit}, as mean ± standard error over n seeds."]
    notes += [f"Not the published protocol: {d}." for d in comparison.first.record["departures"]]
    return Table(comparison.title, rows, _WORDS, notes)


def paired(comparison: Comparison, baseline: str | None) -> list[tuple[Method, Method, Estimate]]:
    """Set each method against the best one, or against the best one of a named strategy."""
    methods = comparison.methods
    bases = [
        m for m in methods if not baseline or components(m.first.strategy) == components(baseline)
    ]
    return [
        (method, base, difference)
        for base in bases[:1]
        for method in methods
        if method is not base and (difference := method.minus(base))
    ]


def _differences(comparison: Comparison, baseline: str | None) -> Table:
    scale = 100 if comparison.first.in_percent else 1
    rows = [
        _name(method) | {"minus": base.label, "n": str(found.n), "difference": _cell(found, scale)}
        for method, base, found in paired(comparison, baseline)
    ]
    note = "The difference in the average, paired over the n seeds that both have."
    return Table(f"{comparison.title}: paired differences", rows, _WORDS, [note])


def _costs(comparison: Comparison) -> Table:
    rows = []
    for method in comparison.methods:
        records = [run.record for run in method.runs]
        stored = Estimate.of([record["strategy_bytes"] for record in records])
        rows.append(
            _name(method)
            | {
                "task ids": "yes" if records[0]["uses_task_ids"] else "no",
                "sees all tasks": "yes" if records[0]["sees_all_tasks"] else "",
                "parameters": f"{records[0]['parameters']:,}",
                "stored bytes": f"{stored.mean:,.0f}" if stored else "unknown",
                "train s": f"{fmean(r['timing']['train_seconds'] for r in records):,.1f}",
                "eval s": f"{fmean(r['timing']['eval_seconds'] for r in records):,.1f}",
            }
        )
    return Table(f"{comparison.title}: costs", rows, _WORDS, ["Means per run."])


def tidy(comparisons: Sequence[Comparison], baseline: str | None) -> str:
    """Return CSV with one row for each method and quantity. Accuracies are fractions."""
    rows = []
    for comparison in comparisons:
        found = [(m, "difference", base.label, d) for m, base, d in paired(comparison, baseline)]
        for method in comparison.methods:
            numbers = pd.DataFrame(
                run.metrics | run.record["timing"] | {key: run.record[key] for key in _COSTS}
                for run in method.runs
            )
            for quantity, values in numbers.items():
                if estimate := Estimate.of(values.dropna().tolist()):
                    found.append((method, str(quantity), "", estimate))
        for method, quantity, minus, estimate in found:
            words = {"scenario": method.first.scenario, "protocol": comparison.title}
            words |= _name(method) | {"quantity": quantity, "minus": minus}
            rows.append({key: as_text(text) for key, text in words.items()} | vars(estimate))
    return pd.DataFrame(rows).to_csv(index=False, lineterminator="\n")
