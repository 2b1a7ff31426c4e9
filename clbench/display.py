"""What a run shows: a progress bar, or plain lines off a terminal, and then a table."""

import time
from collections.abc import Sequence
from datetime import timedelta

from rich import box, progress
from rich.console import Console
from rich.table import Table

from clbench.engine.plan import Plan
from clbench.grid import Outcome
from clbench.published import comparable
from clbench.results import Result
from clbench.terminal import console, show
from clbench.trainer import Progress

_SECONDS_BETWEEN_UPDATES = 0.1
_HEADINGS = {
    "average_accuracy": "average",
    "forgetting": "forgetting",
    "backward_transfer": "backward",
    "forward_transfer": "forward",
    "learning_accuracy": "learning",
}


class ConsoleProgress(Progress):
    def __init__(self, output: Console | None = None) -> None:
        self.console = output or console(stderr=True)
        self.bar: progress.Progress | None = None

    def started(self, label: str, done: int, total: int) -> None:
        self.label, self.first, self.total = label, done, total
        self.start = self.updated = time.monotonic()
        self.plans: dict[str, Plan] = {}
        self.message(f"{label}: {f'resuming after task {done} of {total}' if done else 'starting'}")
        if self.console.is_terminal or self.console.is_jupyter:
            text = progress.TextColumn("{task.description}", markup=False)
            columns = progress.BarColumn(), progress.MofNCompleteColumn(), text
            self.bar = progress.Progress(*columns, console=self.console, transient=True)
            self.bar_task = self.bar.add_task("", total=total, completed=done)
            self.bar.start()
        self.latest = ""

    def planned(self, phase: str, plan: Plan) -> None:
        if self.plans.get(phase) != plan:
            self.plans[phase] = plan
            choices = [
                f"{name.replace('_', ' ')} {'on' if choice else f'off ({choice.reason})'}"
                for name, choice in vars(plan).items()
            ]
            self.message(f"  engine, {phase} phase: {', '.join(choices)}")

    def advanced(self, visits: float) -> None:
        if self.bar and time.monotonic() - self.updated > _SECONDS_BETWEEN_UPDATES:
            self.updated = time.monotonic()
            text = f"{self._time_left(visits)} left  {self.latest}"
            self.bar.update(self.bar_task, completed=visits, description=text)

    def scored(self, visit: int, task: str, scores: dict[str, float | None]) -> None:
        self.latest = ", ".join(f"{k} {v:.4f}" for k, v in scores.items() if v is not None)
        if not self.bar:
            left = self._time_left(visit)
            self.message(f"  task {visit}/{self.total} {task}: {self.latest}, {left} left")

    def _time_left(self, visits: float) -> timedelta:
        pace = (time.monotonic() - self.start) / max(visits - self.first, 1e-9)
        return timedelta(seconds=round(pace * max(self.total - visits, 0)))

    def message(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    def stopped(self) -> None:
        if self.bar:
            self.bar.stop()
            self.bar = None


def show_outcomes(outcomes: Sequence[Outcome]) -> None:
    """Print a table for each scenario, with a row for each run."""
    for scenario in dict.fromkeys(outcome.spec.scenario_name for outcome in outcomes):
        own = [outcome for outcome in outcomes if outcome.spec.scenario_name == scenario]
        rows = [_row(outcome) for outcome in own]
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for heading in dict.fromkeys(heading for row in rows for heading in row):
            table.add_column(heading, justify="left" if heading == "strategy" else "right")
        for row in rows:
            table.add_row(*(row.get(str(column.header), "") for column in table.columns))
        protocols = dict.fromkeys(_protocol(outcome) for outcome in own)
        show(f"\n{scenario}: {'; '.join(protocols)}", table)
        for note in dict.fromkeys(note for outcome in own for note in _notes(outcome)):
            show(note)


def _protocol(outcome: Outcome) -> str:
    scenario = outcome.spec.scenario
    return f"{scenario.setting}-incremental, scored on {scenario.score_on} data"


def _row(outcome: Outcome) -> dict[str, str]:
    row = {"strategy": outcome.spec.strategy_name, "seed": str(outcome.spec.seed)}
    if (result := outcome.result) is None:
        return row | {"tasks": "", "average": "failed"}
    row["tasks"] = str(result.visits)
    in_percent = result.record["measures"][0].endswith("accuracy")
    for name, value in result.metrics.items():
        heading = _HEADINGS.get(name, name.removeprefix("average_").replace("_", " "))
        row[heading] = "" if value is None else f"{value:.2%}" if in_percent else f"{value:.2f}"
        if name == "average_accuracy" and (published := _published(result)):
            row["published"] = published
    return row


def _published(result: Result) -> str:
    rows = [row for row in comparable(result) if row.after_tasks == result.visits]
    return f"{rows[0].percent}%" if rows else ""


def _notes(outcome: Outcome) -> list[str]:
    if (result := outcome.result) is None:
        return [f"{outcome.spec.label} failed: {outcome.error}"]
    notes = [f"Not the published protocol: {text}." for text in result.record["departures"]]
    if outcome.spec.grids() and not outcome.spec.tuning:
        notes.append(f"{result.strategy}'s default strengths aren't tuned for this scenario.")
    if result.record["sees_all_tasks"]:
        notes.append(f"{result.strategy} sees all tasks at once: it is an upper bound.")
    return [*notes, f"Results are in {result.folder.parent}"]
