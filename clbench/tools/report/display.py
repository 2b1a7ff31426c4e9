"""Tables of runs: how they ended, and how far they have come."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from clbench.config.spec import Spec
from clbench.config.stored import completed
from clbench.runs.execution import Execution
from clbench.runs.launch.dry_run import states
from clbench.runs.launch.grid import Outcome
from clbench.tools.report.quantities import quantities
from clbench.tools.verify.published import final_percent
from clbench.ui.tables import Table, pairs
from clbench.ui.terminal import show


def outcome_tables(outcomes: Sequence[Outcome]) -> Iterator[Table]:
    """Yield a table for each scenario and setting, with a row for each run."""
    for title in dict.fromkeys(map(_title, outcomes)):
        own = [outcome for outcome in outcomes if _title(outcome) == title]
        labels = varied_settings([outcome.spec for outcome in own])
        rows = [_row(outcome, label) for outcome, label in zip(own, labels, strict=True)]
        notes = list(dict.fromkeys(note for outcome in own for note in _notes(outcome)))
        yield Table(title, rows, ("strategy", "settings"), notes)


def show_outcomes(outcomes: Sequence[Outcome]) -> None:
    for table in outcome_tables(outcomes):
        show(*table.for_terminal())
    for out in dict.fromkeys(o.result.folder.parent for o in outcomes if o.result):
        show(f"Results are in {out}")


def show_states(specs: Sequence[Spec], execution: Execution) -> None:
    """List runs, with how far each has come."""
    rows = [
        {
            "scenario": spec.scenario_name,
            "strategy": spec.strategy_name,
            "settings": settings,
            "seed": str(spec.seed),
            "state": state,
        }
        for spec, settings, state in zip(
            specs, varied_settings(specs), states(specs, execution), strict=True
        )
    ]
    title = f"{len(rows)} runs, {sum(row['state'] == 'done' for row in rows)} done"
    show(*Table(title, rows, ("scenario", "strategy", "settings", "state")).for_terminal())


def varied_settings(specs: Sequence[Spec]) -> list[str]:
    """For each run, write the settings that tell it from others of its scenario and strategy."""
    configs = [((spec.scenario_name, spec.strategy_name), spec.config()) for spec in specs]
    seen: dict[tuple[object, str], set[str]] = defaultdict(set)
    for pair, config in configs:
        for key, value in config.items():
            seen[pair, key].add(repr(value))
    return [
        pairs({key: value for key, value in config.items() if len(seen[pair, key]) > 1})
        for pair, config in configs
    ]


def _title(outcome: Outcome) -> str:
    name, scenario = outcome.spec.scenario_name, outcome.spec.scenario
    return f"{name}: {scenario.setting}-incremental, scored on {scenario.score_on} data"


def _row(outcome: Outcome, settings: str) -> dict[str, str]:
    spec = outcome.spec
    row = {"strategy": spec.strategy_name, "settings": settings, "seed": str(spec.seed)}
    if (result := outcome.result) is None:
        return row | {"tasks": "", "average": "failed"}
    row["tasks"] = str(result.visits)
    for quantity in (own for own in quantities(result) if own.usual):
        value = result.metrics[quantity.name]
        text = "" if value is None else quantity.text(value) + "%" * quantity.percent
        row[quantity.heading] = text
        if quantity.name == "average_accuracy" and (published := final_percent(completed(result))):
            row["published"] = f"{published}%"
    return row


def _notes(outcome: Outcome) -> list[str]:
    if (result := outcome.result) is None:
        return [f"{outcome.spec.label} failed: {outcome.error}"]
    notes = [f"Not the published protocol: {text}." for text in result.record["departures"]]
    if outcome.spec.grids() and not outcome.spec.tuning_on(result.record["stream_length"]):
        notes.append(
            f"{result.strategy}'s default strengths aren't tuned for this protocol and length."
        )
    if not result.in_percent:
        measure = result.record["measures"][0].replace("_", " ")
        notes.append(f"Scores are raw means of {measure}. `clbench report` normalises them.")
    if result.record["sees_all_tasks"]:
        notes.append(f"{result.strategy} sees all tasks at once: it is an upper bound.")
    return notes
