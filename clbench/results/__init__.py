"""A run's folder: writing it, and reading it back. This needs no PyTorch."""

import csv
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from clbench.errors import ClbenchError, unknown
from clbench.files import write_atomically
from clbench.results import schema
from clbench.results.matrices import ROW_LABEL, Cells, checksum, read_csv, to_csv
from clbench.results.matrices import as_text as as_text
from clbench.results.metrics import curve_area, metrics
from clbench.results.pooled import pooled_metrics
from clbench.results.schema import FORMAT

if TYPE_CHECKING:
    import pandas as pd


class Damaged(ClbenchError):
    """A file of a run isn't as clbench wrote it."""

    @classmethod
    def file(cls, path: Path, problem: object) -> "Damaged":
        way_out = "Restore it from a copy, or delete it and the run's command makes it again."
        return cls(f"{path} is damaged: {problem}. {way_out}")


@dataclass(frozen=True, repr=False)
class Result:
    """One run. `record` is its `run.json`, and the matrices are read when first used."""

    folder: Path
    record: dict[str, Any]
    """Its keys and their types are in `clbench.results.schema.Record`."""
    _longer: "Result | None" = field(default=None, compare=False)
    """The run that this is the start of."""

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

    @property
    def files(self) -> list[Path]:
        """Its matrices' files."""
        measures = self.record["measures"]
        return [self.folder / matrix_file(measures, name) for name in measures]

    @cached_property
    def matrix(self) -> "pd.DataFrame":
        """The score on each task (columns) after each finished task (rows, from 1)."""
        return self.measure(None)

    @property
    def class_accuracy(self) -> "pd.Series[float]":
        """The accuracy on each named class at the end, by task and class."""
        found = zip(self.record["tasks"], self.record.get("class_accuracy", ()), strict=False)
        rows = [(task, *item) for task, own in found for item in own.items()]
        import pandas as pd

        table = pd.DataFrame(rows, columns=["task", "class", "accuracy"])
        return table.set_index(["task", "class"])["accuracy"]

    def measure(self, name: str | None) -> "pd.DataFrame":
        """Return the matrix of any measure in `record["measures"]`."""
        return frame(self._cells(name or self.record["measures"][0]), self.record["tasks"])

    def _cells(self, name: str) -> Cells:
        tasks, measures = self.record["tasks"], self.record["measures"]
        if self._longer:
            return self._longer._cells(name)[: self.visits, : len(tasks)]
        if name not in measures:
            raise unknown("measure", name, measures)
        path = self.folder / matrix_file(measures, name)
        try:
            cells, ahead = read_csv(path, self.visits, tasks)
            if self.complete and not ahead and not self._matches(name, cells):
                raise ValueError("its scores aren't those that run.json was made from")
        except OSError as error:
            raise ClbenchError(f"Can't read {path}: {error.strerror}.") from None
        except (ValueError, csv.Error) as error:
            raise Damaged.file(path, error) from None
        return cells

    def _matches(self, name: str, cells: Cells) -> bool:
        if (expected := self.record.get("checksums", {}).get(name)) is not None:
            return math.isclose(checksum(cells), expected, rel_tol=1e-9, abs_tol=1e-5)
        # Older records have only the last row's average to go by.
        main = name == self.record["measures"][0]
        expected = self.metrics.get("average_accuracy" if main else f"average_{name}")
        return expected is None or math.isclose(
            cells[-1, np.unique(self.record["order"])].mean(), expected, abs_tol=1e-6
        )

    def check(self) -> None:
        """Raise if a matrix is damaged."""
        self.matrix  # noqa: B018
        for name in self.record["measures"][1:]:
            self._cells(name)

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
        result = replace(self, record=self.record | shorter, _longer=self)
        result.record.pop("class_accuracy", None)
        matrices = {name: result._cells(name) for name in self.record["measures"]}
        result.record["metrics"] = summarise(matrices, result.record)
        return result

    def __repr__(self) -> str:
        run = f"{self.scenario} {self.strategy} seed {self.seed}"
        return f"<Result of {run}: {self.status}, {self.visits} tasks>"


def frame(cells: Any, tasks: list[str]) -> "pd.DataFrame":
    import pandas as pd  # Slow to import, and a refused run needn't wait for it.

    return pd.DataFrame(cells, pd.RangeIndex(1, len(cells) + 1, name=ROW_LABEL), tasks, copy=False)


def matrix_file(measures: list[str], name: str | None) -> str:
    return "matrix.csv" if name is None or name == measures[0] else f"matrix-{name}.csv"


def summarise(matrices: dict[str, Any], record: Mapping[str, Any]) -> dict[str, float | None]:
    """Return the standard metrics of the first measure, and the average of each other one."""
    main, *others = (metrics(m, record["order"], record["untrained"]) for m in matrices.values())
    sizes = [own.get("scored") for own in record.get("classes", ())]
    if sizes and all(sizes):
        main |= pooled_metrics(next(iter(matrices.values())), record["order"], sizes)
    for name, found in zip(list(matrices)[1:], others, strict=True):
        main[f"average_{name}"] = found["average_accuracy"]
    for name, key in ("learning_curve_area", "scores"), ("anytime_accuracy", "seen"):
        if areas := [curve_area(own["steps"], own[key]) for own in record["curves"] if key in own]:
            main[name] = float(np.mean(areas))
    return main


def write(folder: Path, record: Mapping[str, Any], matrices: dict[str, Any]) -> Result:
    """Write `run.json` last, so that it never claims more than the matrices hold."""
    record = dict(record)
    for name, given in matrices.items():
        cells = np.asarray(given, float)
        path = folder / matrix_file(record["measures"], name)
        write_atomically(path, to_csv(cells, record["tasks"]))
        record["checksums"] = record.get("checksums", {}) | {name: checksum(cells)}
    write_atomically(folder / "run.json", json.dumps(record, indent=1, allow_nan=False) + "\n")
    return Result(folder, record)


def read(folder: Path) -> Result:
    path = folder / "run.json"
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise ClbenchError(f"Can't read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise Damaged.file(path, error) from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise ClbenchError(f"{path} isn't a clbench result. Move it away.")
    if record["format"] > FORMAT:
        raise ClbenchError(f"{path} is from a newer clbench. Upgrade to read it.")
    if problem := schema.problem(record):
        raise Damaged.file(path, problem)
    return Result(folder, record)


def folders(root: str | Path) -> list[Path]:
    """Return the folder of every run in or below one."""
    root = Path(root).expanduser()
    if not (paths := sorted(root.rglob("run.json"))):
        raise ClbenchError(f"There are no runs in {root}: it holds no run.json.")
    return [path.parent for path in paths]


def load_all(
    folder: str | Path, skip: Callable[[ClbenchError], object] | None = None
) -> list[Result]:
    """Read every run in or below a folder.

    With `skip`, a foreign or damaged run is left out, and `skip` gets the reason.
    """
    if not skip:
        return [read(own) for own in folders(folder)]
    found = []
    for own in folders(folder):
        try:
            (result := read(own)).check()
            found.append(result)
        except ClbenchError as error:
            skip(error)
    return found


def load(folder: str | Path) -> Result | list[Result]:
    """Read a run's own folder as a result, and any other folder as the list of runs below it."""
    root = Path(folder).expanduser()
    return read(root) if (root / "run.json").exists() else load_all(root)
