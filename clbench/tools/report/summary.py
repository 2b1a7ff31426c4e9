"""A report's numbers, as tables of text and as tidy rows."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from clbench.results import Result
from clbench.tools.report.choices import Choices
from clbench.tools.report.groups import Comparison
from clbench.tools.report.methods import SPREADS, Estimate, Method
from clbench.tools.report.quantities import Quantity
from clbench.tools.verify.published import final_percent
from clbench.ui.tables import Table

_BYTES_PER_PARAMETER = 4  # For a record without `network_bytes`.
_WORDS = ("method", "settings", "task", "task ids", "run", "status", "error")
_RAW = Quantity("", "", percent=False, sign=1)


def tables(comparison: Comparison, choices: Choices) -> dict[str, Table]:
    """Return a comparison's tables, by the end of their files' names."""
    found = {"scores": _scores(comparison, choices), "costs": _costs(comparison)}
    if not comparison.first.in_percent:
        found["raw"] = _raw_scores(comparison, choices.spread)
    return found


def left_out(runs: Sequence[Result], unread: Sequence[str]) -> Table:
    rows = [
        {
            "run": run.folder.name,
            "status": run.status,
            "tasks": str(run.visits),
            "error": run.record["error"] or "",
        }
        for run in runs
        if not run.complete
    ]
    rows += [{"status": "unreadable", "error": reason} for reason in unread]
    note = "An unfinished run counts only in a table whose length it has reached."
    return Table("Unfinished and unreadable runs", rows, _WORDS, [note])


def _name(method: Method) -> dict[str, str]:
    return {"method": method.name, "settings": method.settings}


def _cell(estimate: Estimate | None, quantity: Quantity, kind: str, n: int, sign: str = "") -> str:
    """A value that only some of a row's `n` seeds have says how many."""
    if estimate is None:
        return ""
    spread = estimate.spread(kind)
    text = quantity.text(estimate.mean, sign)
    text += "" if spread is None else f" ± {quantity.text(spread)}"
    return text if estimate.n == n else f"{text} (n={estimate.n})"


def _scores(comparison: Comparison, choices: Choices) -> Table:
    methods, headline, base = comparison.methods, comparison.quantities[0], comparison.base
    known = {quantity.name: quantity for quantity in comparison.quantities}
    usual = [name for name, quantity in known.items() if quantity.usual]
    columns = [known[name] for name in choices.metrics or usual if name in known]
    rows = [_name(method) | {"n": str(len(method.runs))} for method in methods]
    bold = set()
    # The paired difference and the published value stand beside the number that they speak of.
    for quantity in columns if headline in columns else [*columns, headline]:
        estimates = [method.estimate(quantity.name) for method in methods]
        for method, row, estimate in zip(methods, rows, estimates, strict=True):
            n = len(method.runs)
            if quantity in columns:
                row[quantity.heading] = _cell(estimate, quantity, choices.spread, n)
            if quantity is headline and base:
                difference = comparison.differences.get(method)
                row[f"vs {base.label}"] = _cell(difference, quantity, choices.spread, n, "+")
            if quantity.name == "average_accuracy" and not choices.metrics:
                row["published"] = str(final_percent(method.first) or "")
        bold |= {(number, quantity.heading) for number in _best(methods, estimates, quantity)}
    notes = _notes(comparison, columns, choices.spread)
    return Table(comparison.title, rows, _WORDS, notes, comparison.remarks, bold)


def _best(methods: list[Method], estimates: list[Estimate | None], quantity: Quantity) -> list[int]:
    """Return the rows that show the best mean. An upper bound is no rival."""
    means = {
        number: quantity.sign * float(quantity.text(estimate.mean))
        for number, (method, estimate) in enumerate(zip(methods, estimates, strict=True))
        if estimate and not method.first.record["sees_all_tasks"]
    }
    if len(set(means.values())) < 2:
        return []
    best = max(means.values())
    return [number for number, mean in means.items() if mean == best]


def _notes(comparison: Comparison, columns: list[Quantity], spread: str) -> list[str]:
    raw = ", ".join(quantity.heading for quantity in columns if not quantity.percent)
    unit = f"Percent (but for {raw})" if raw else "Percent"
    notes = [f"{unit}, as mean ± {SPREADS[spread]} over n seeds."]
    if comparison.base and comparison.differences:
        notes.append(
            f"The difference in {comparison.quantities[0].heading} from {comparison.base.label} "
            "is paired by seed."
        )
    if not comparison.first.in_percent:
        notes.append("Per task, 0 is the untrained score and 100 the best mean in this comparison.")
    bounds = dict.fromkeys(m.name for m in comparison.methods if m.first.record["sees_all_tasks"])
    notes += [f"{name} sees all tasks at once: it is an upper bound." for name in bounds]
    departures = comparison.first.record["departures"]
    return notes + [f"Not the published protocol: {departure}." for departure in departures]


def _raw_scores(comparison: Comparison, spread: str) -> Table:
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
            cells = {
                k: _cell(Estimate.of(own), _RAW, spread, len(raw)) for k, own in scores.items()
            }
            rows.append(_name(method) | {"task": record["tasks"][task]} | cells)
    measure = record["measures"][0].replace("_", " ")
    return Table(f"{comparison.title}: raw {measure}", rows, _WORDS)


def total_bytes(run: Result) -> int | None:
    """Return the size of the network and of what the strategies hold, if that is known."""
    stored = run.record["strategy_bytes"]
    network = run.record.get("network_bytes", _BYTES_PER_PARAMETER * run.record["parameters"])
    return None if stored is None else network + stored


def costs_of(run: Result) -> dict[str, Any]:
    keys = ("parameters", "strategy_bytes", "uses_task_ids")
    costs = run.record["timing"] | {key: run.record[key] for key in keys}
    trained = run.record.get("trained_parameters")
    return costs | {"trained_parameters": trained, "total_bytes": total_bytes(run)}


def _costs(comparison: Comparison) -> Table:
    rows = []
    for method in comparison.methods:
        record = method.first.record
        row = _name(method) | {"task ids": "yes" if record["uses_task_ids"] else "no"}
        if costs := [costs_of(run) for run in method.uncut]:
            stored = Estimate.of(own["strategy_bytes"] for own in costs)
            trained = Estimate.of(own["trained_parameters"] for own in costs)
            row |= {
                "parameters": f"{fmean(own['parameters'] for own in costs):,.0f}",
                "trained": f"{trained.mean:,.0f}" if trained else "unknown",
                "stored bytes": f"{stored.mean:,.0f}" if stored else "unknown",
                "train s": f"{fmean(own['train_seconds'] for own in costs):,.1f}",
                "eval s": f"{fmean(own['eval_seconds'] for own in costs):,.1f}",
            }
        rows.append(row)
    whole = all(len(method.uncut) == len(method.runs) for method in comparison.methods)
    note = "Means per run." if whole else "Means over the runs that ended at this length."
    return Table(f"{comparison.title}: costs", rows, _WORDS, [note])


def tidy(comparison: Comparison) -> list[dict[str, Any]]:
    """Return one row for each method and quantity. Accuracies are fractions."""
    rows = []
    for method in comparison.methods:
        numbers = [*method.metrics, *map(costs_of, method.uncut)]
        estimates = {
            (name, ""): Estimate.of(own.get(name) for own in numbers)
            for name in dict.fromkeys(name for own in numbers for name in own)
        }
        if comparison.base:
            estimates["difference", comparison.base.label] = comparison.differences.get(method)
        words = {"scenario": method.first.scenario, "protocol": comparison.title}
        words |= {"strategy": method.first.strategy, "name": method.name}
        rows += [
            words | {"settings": method.settings, "quantity": name, "minus": minus} | vars(estimate)
            for (name, minus), estimate in estimates.items()
            if estimate
        ]
    return rows
