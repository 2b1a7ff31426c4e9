"""How a run is going: a bar in a terminal, one line that changes in a notebook, or else a log."""

import sys
import time
from datetime import timedelta

from rich import progress

from clbench.engine.plan import UNREMARKABLE, Plan
from clbench.ui.terminal import console, in_notebook, printable

_SECONDS_BETWEEN_UPDATES = 0.1
_NOTEBOOK_LINE = 100


class Progress:
    """Is told how a run is going. This one shows nothing."""

    def started(self, label: str, done: int, total: int) -> None: ...

    def planned(self, phase: str, plan: Plan) -> None: ...

    def advanced(self, visits: float) -> None: ...

    def scored(self, visit: int, task: str, scores: dict[str, float | None]) -> None:
        """`scores` has the "new" task's and, after a full row, the "average" so far."""

    def message(self, text: str) -> None: ...

    def stopped(self) -> None: ...


class ConsoleProgress(Progress):
    """With `shared`, other runs print too: so it draws no bar, and each line names its run."""

    def __init__(self, *, shared: bool = False) -> None:
        self.console, self.shared, self.indent = console(stderr=True), shared, "  "
        self.bar: progress.Progress | None = None

    def started(self, label: str, done: int, total: int) -> None:
        self.label, self.first, self.total = label, done, total
        self.start = self.updated = time.monotonic()
        self.plans: dict[str, Plan] = {}
        self._passing(
            f"{label}: {f'resuming after task {done} of {total}' if done else 'starting'}"
        )
        if self.shared or in_notebook():
            self.indent = f"{label}: "
        elif self.console.is_terminal:
            text = progress.TextColumn("{task.description}", markup=False)
            columns = progress.BarColumn(), progress.MofNCompleteColumn(), text
            self.bar = progress.Progress(*columns, console=self.console, transient=True)
            self.bar_task = self.bar.add_task("", total=total, completed=done)
            self.bar.start()
        self.latest = ""

    def planned(self, phase: str, plan: Plan) -> None:
        if self.plans.get(phase) != plan:
            self.plans[phase] = plan
            choices = {name.replace("_", " "): choice for name, choice in vars(plan).items()}
            used = ", ".join(name for name, choice in choices.items() if choice) or "plain PyTorch"
            causes: dict[str, list[str]] = {}
            for name, choice in choices.items():
                if not choice and choice.reason not in UNREMARKABLE:
                    causes.setdefault(choice.reason, []).append(name)
            missed = [f"; no {' or '.join(names)}, as {why}" for why, names in causes.items()]
            self._passing(f"{self.indent}engine, {phase} phase: {used}{''.join(missed)}")

    def advanced(self, visits: float) -> None:
        if self.bar and time.monotonic() - self.updated > _SECONDS_BETWEEN_UPDATES:
            self.updated = time.monotonic()
            text = f"{self._time_left(visits)} left  {self.latest}"
            self.bar.update(self.bar_task, completed=visits, description=text)

    def scored(self, visit: int, task: str, scores: dict[str, float | None]) -> None:
        self.latest = ", ".join(f"{k} {v:.4f}" for k, v in scores.items() if v is not None)
        if not self.bar:
            left = self._time_left(visit)
            say = self.message if visit == self.total else self._passing
            say(f"{self.indent}task {visit}/{self.total} {task}: {self.latest}, {left} left")

    def _time_left(self, visits: float) -> timedelta:
        pace = (time.monotonic() - self.start) / max(visits - self.first, 1e-9)
        return timedelta(seconds=round(pace * max(self.total - visits, 0)))

    def _passing(self, text: str) -> None:
        """In a notebook the next line replaces it. The mark is in the text, which workers relay."""
        self.message(f"{text[:_NOTEBOOK_LINE]}\r" if in_notebook() else text)

    def message(self, text: str) -> None:
        if in_notebook():
            line = printable(text.removesuffix("\r")).ljust(_NOTEBOOK_LINE)
            print(line, end="\r" if text.endswith("\r") else "\n", file=sys.stderr, flush=True)
        else:
            self.console.print(text, soft_wrap=True)

    def stopped(self) -> None:
        if self.bar:
            self.bar.stop()
            self.bar = None
