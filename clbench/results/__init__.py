"""A run's folder: writing it, and reading it back. This needs no PyTorch."""

import csv
import json
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from clbench.errors import ClbenchError
from clbench.files import write_atomically
from clbench.results.metrics import curve_area, metrics

FORMAT = 1

_REQUIRED = ("scenario", "strategy", "seed", "status", "config", "metrics", "tasks", "order")


@dataclass(frozen=True, repr=False)
class Result:
    """One run. `record` is its `run.json`, and the matrices are read when first used."""

    folder: Path
    record: dict[str, Any]

    @property
    def scenario(self) -> str:
        return str(self.record["scenario"])

    @property
    def strategy(self) -> str:
        return str(self.record["strategy"])

    @property
    def seed(self) -> int:
        return int(self.record["seed"])

    @property
    def status(self) -> str:
        """One of finished, stopped (by `--tasks`), running, interrupted and failed."""
        return str(self.record["status"])

    @property
    def complete(self) -> bool:
        """Whether it ran as far as it was asked to."""
        return self.status in ("finished", "stopped")

    @property
    def numerics(self) -> int:
        """The version of the core's numerics. Runs of different versions are never pooled."""
        return int(self.record.get("numerics", 1))

    @property
    def date(self) -> datetime | None:
        """When the record was last written. Format 1 didn't say."""
        return datetime.fromisoformat(self.record["date"]) if "date" in self.record else None

    @property
    def config(self) -> dict[str, Any]:
        return dict(self.record["config"])

    @property
    def metrics(self) -> dict[str, float | None]:
        return dict(self.record["metrics"])

    @property
    def visits(self) -> int:
        """The number of rows in the matrix."""
        return len(self.record["order"])

    @property
    def in_percent(self) -> bool:
        """Whether the matrix holds fractions, which tables show as percentages."""
        return bool(self.record["measures"][0].endswith("accuracy"))

    @cached_property
    def matrix(self) -> pd.DataFrame:
        """The score on each task (columns) after each finished task (rows, from 1)."""
        return self.measure(None)

    def measure(self, name: str | None) -> pd.DataFrame:
        """Return the matrix of any measure in `record["measures"]`."""
        path = self.folder / matrix_file(self.record["measures"], name)
        tasks = self.record["tasks"]
        try:
            with path.open(encoding="utf-8", newline="") as file:
                _, *rows = csv.reader(file)
            # After a kill, this file can be a row ahead of run.json.
            cells = [[float(cell or "nan") for cell in row[1 : len(tasks) + 1]] for row in rows]
            return frame(np.reshape(cells[: self.visits], (self.visits, len(tasks))), tasks)
        except (OSError, ValueError) as error:
            raise ClbenchError(f"Can't read {path}: {error}") from None

    def first(self, visits: int) -> "Result":
        """Return the result as it was after its first visits. Timings stay the whole run's."""
        if visits >= self.visits:
            return self
        order = self.record["order"][:visits]
        tasks = self.record["tasks"][: max(order) + 1]
        curves = [curve for curve in self.record["curves"] if curve["after_task"] <= visits]
        shorter = {
            "status": "stopped",
            "error": None,
            "order": order,
            "tasks": tasks,
            "curves": curves,
        }
        shorter["untrained"] = self.record["untrained"][: len(tasks)]
        result = replace(self, record=self.record | shorter)
        matrices = {name: result.measure(name).to_numpy() for name in self.record["measures"]}
        result.record["metrics"] = summarise(matrices, result.record)
        return result

    def __repr__(self) -> str:
        run = f"{self.scenario} {self.strategy} seed {self.seed}"
        return f"<Result of {run}: {self.status}, {self.visits} tasks>"


def frame(cells: Any, tasks: list[str]) -> pd.DataFrame:
    return pd.DataFrame(cells, pd.RangeIndex(1, len(cells) + 1, name="after_task"), tasks)


def matrix_file(measures: list[str], name: str | None) -> str:
    return "matrix.csv" if name is None or name == measures[0] else f"matrix-{name}.csv"


def as_text(cell: str) -> str:
    """Stop a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def summarise(matrices: dict[str, Any], record: dict[str, Any]) -> dict[str, float | None]:
    """Return the standard metrics of the first measure, and the average of each other one."""
    main, *others = (metrics(m, record["order"], record["untrained"]) for m in matrices.values())
    for name, found in zip(list(matrices)[1:], others, strict=True):
        main[f"average_{name}"] = found["average_accuracy"]
    if areas := [curve_area(curve["steps"], curve["scores"]) for curve in record["curves"]]:
        main["learning_curve_area"] = float(np.mean(areas))
    return main


def write(folder: Path, record: dict[str, Any], matrices: dict[str, Any]) -> Result:
    """Write `run.json` last, so that it never claims more than the matrices hold."""
    for name, cells in matrices.items():
        table = frame(cells, [as_text(task) for task in record["tasks"]])
        path = folder / matrix_file(record["measures"], name)
        write_atomically(path, table.to_csv(lineterminator="\n"))
    write_atomically(folder / "run.json", json.dumps(record, indent=1, allow_nan=False) + "\n")
    return Result(folder, record)


def read(folder: Path) -> Result:
    path = folder / "run.json"
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ClbenchError(f"Can't read {path}: {error}") from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise ClbenchError(f"{path} isn't a clbench result.")
    if record["format"] > FORMAT:
        raise ClbenchError(f"{path} is from a newer clbench. Upgrade to read it.")
    if missing := [key for key in _REQUIRED if key not in record]:
        raise ClbenchError(f"{path} is damaged: it has no {missing[0]!r}.")
    return Result(folder, record)


def load_all(folder: str | Path) -> list[Result]:
    """Read every run in or below a folder."""
    root = Path(folder).expanduser()
    if not (paths := sorted(root.rglob("run.json"))):
        raise ClbenchError(f"There are no runs in {root}: it holds no run.json.")
    return [read(path.parent) for path in paths]


def load(folder: str | Path) -> Result | list[Result]:
    """Read a run's own folder as a result, and any other folder as the list of runs below it."""
    root = Path(folder).expanduser()
    return read(root) if (root / "run.json").exists() else load_all(root)
