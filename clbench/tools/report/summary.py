"""A report's numbers, as tables of text and as tidy rows."""

from collections.abc import Sequence
from statistics import fmean

import pandas as pd

from clbench.config.card import components
from clbench.errors import unknown
from clbench.results import Result, as_text
from clbench.tools.report.groups import Comparison, Estimate, Method
from clbench.tools.verify.published import final_percent
from clbench.ui.tables import Table, metric_heading

_COSTS = ("parameters", "strategy_bytes", "uses_task_ids")
_WORDS = ("strategy", "settings", "minus", "task", "task ids", "run", "status", "error")


def tables(
    comparisons: Sequence[Comparison], results: Sequence[Result], baseline: str | None
) -> list[Table]:
    if baseline and not any(components(run.strategy) == components(baseline) for run in results):
        raise unknown("baseline", baseline, {run.strategy for run in results})
    found = []
    for comparison in comparisons:
        found += [_scores(comparison), _differences(comparison, baseline), _costs(comparison)]
        found += [] if comparison.first.in_percent else [_raw_scores(comparison)]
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


def _cell(estimate: Estimate | None, scale: float = 100) -> str:
    if estimate is None:
        return ""
    error = estimate.standard_error
    return f"{scale * estimate.mean:z.2f}" + ("" if error is None else f" ± {scale * error:.2f}")


def _scores(comparison: Comparison) -> Table:
    rows = []
    for method in comparison.methods:
        row = _name(method) | {"n": str(len(method.runs))}
        for metric in method.metrics[0]:
            row[metric_heading(metric)] = _cell(method.estimate(metric))
        rows.append(row | {"published": str(final_percent(method.first) or "")})
    notes = ["Percent, as mean ± standard error over n seeds."]
    if not comparison.first.in_percent:
        notes.append("Per task, 0 is the untrained score and 100 the best mean in this comparison.")
    notes += [f"Not the published protocol: {d}." for d in comparison.first.record["departures"]]
    return Table(comparison.title, rows, _WORDS, notes)


def _raw_scores(comparison: Comparison) -> Table:
    rows, record = [], comparison.first.record
    last_visits = {task: visit for visit, task in enumerate(record["order"])}
    for method in comparison.methods:
        raw = method.raw_matrices()
        for task, visit in last_visits.items():
            scores = {
                "untrained": [run.record["untrained"][task] for run in method.runs],
                "when learned": raw[:, visit, task].tolist(),
                "at the end": raw[:, -1, task].tolist(),
            }
            cells = {heading: _cell(Estimate.of(own), 1) for heading, own in scores.items()}
            rows.append(_name(method) | {"task": record["tasks"][task]} | cells)
    measure = record["measures"][0].replace("_", " ")
    return Table(f"{comparison.title}: raw {measure}", rows, _WORDS)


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
    rows = [
        _name(method) | {"minus": base.label, "n": str(found.n), "difference": _cell(found)}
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
                own | run.record["timing"] | {key: run.record[key] for key in _COSTS}
                for run, own in zip(method.runs, method.metrics, strict=True)
            )
            for quantity, values in numbers.items():
                if estimate := Estimate.of(values.dropna().tolist()):
                    found.append((method, str(quantity), "", estimate))
        for method, quantity, minus, estimate in found:
            words = {"scenario": method.first.scenario, "protocol": comparison.title}
            words |= _name(method) | {"quantity": quantity, "minus": minus}
            rows.append({key: as_text(text) for key, text in words.items()} | vars(estimate))
    return pd.DataFrame(rows).to_csv(index=False, lineterminator="\n")
