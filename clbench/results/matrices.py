"""A matrix as CSV. Reading goes by its labels, as users save the file again from other tools."""

import csv
import io
from itertools import compress, count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Cells = NDArray[np.float64]

ROW_LABEL = "after_task"


def as_text(cell: str) -> str:
    """Stop a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def to_csv(cells: Cells, tasks: list[str]) -> str:
    """Runs of empty cells are written at once, since a long stream's rows are mostly empty."""
    header = io.StringIO()
    csv.writer(header).writerow([ROW_LABEL, *map(as_text, tasks)])
    parts = [header.getvalue().removesuffix("\r\n")]
    for visit, row in enumerate(cells, 1):
        parts.append(f"\n{visit}")
        columns, last = np.flatnonzero(row == row), -1
        for column, score in zip(columns.tolist(), row[columns].tolist(), strict=True):
            parts.append(f"{',' * (column - last)}{score!r}")
            last = column
        parts.append("," * (len(tasks) - 1 - last))
    return "".join([*parts, "\n"])


def read_csv(path: Path, visits: int, tasks: list[str]) -> tuple[Cells, bool]:
    """Return the cells, and whether the file has later rows too, as it can after a kill."""
    cells, numbers = np.full((visits, len(tasks)), np.nan), []
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = filter(any, csv.reader(file))
        header = next(rows, [])
        if ROW_LABEL not in header:
            raise ValueError(f"it has no column {ROW_LABEL}")
        start = header.index(ROW_LABEL) + 1
        for name, task in zip(header[start:] + [""] * len(tasks), tasks, strict=False):
            if name not in (task, as_text(task)):
                raise ValueError(f"the column of {task!r} is missing or out of place")
        for row in rows:
            if len(row) != len(header):
                raise ValueError(f"a row has {len(row)} cells, and the header {len(header)}")
            numbers.append(number := int(row[start - 1]))
            if 1 <= number <= visits:
                own = row[start : start + len(tasks)]
                cells[number - 1, list(compress(count(), own))] = [*map(float, filter(None, own))]
    if sorted(numbers) != list(range(1, max(visits, len(numbers)) + 1)):
        raise ValueError(f"its rows aren't those after tasks 1 to {visits}")
    return cells, len(numbers) > visits


def checksum(cells: Cells) -> float:
    """Weigh each score by its place. A changed or moved one shows, but a last digit doesn't."""
    places = np.flatnonzero(cells == cells)
    return float(cells.take(places) @ (2 + np.sin(places)))
