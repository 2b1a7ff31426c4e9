"""A CSV table with an example in each row, as people and spreadsheets save it."""

import csv
import io
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from charset_normalizer import from_path

from clbench import ClbenchError, require_memory, unknown
from clbench_scenarios.datasets.items import LABEL_NAMES

_SAMPLED_ROWS = 200
# In order of preference: commas also fall evenly between semicolons when they are decimal.
_DELIMITERS = "\t;|,"
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_ROW_NAMES = re.compile(r"|#|id|index|unnamed: 0", re.IGNORECASE)
_BYTES_PER_CHARACTER = 12


@dataclass(frozen=True)
class Table:
    columns: list[str]
    x: np.ndarray
    labels: np.ndarray
    splits: np.ndarray | None
    """The column named "split", if there is one."""


def read_table(path: Path, label: str | None, ignore: Sequence[str]) -> Table:
    """Every column is a feature but the label, the split, row names and the ignored ones."""
    cells, decimal = _cells(path)
    names = {name.lower(): name for name in cells.columns}
    for name in [*ignore, *filter(None, [label])]:
        if name.lower() not in names:
            raise unknown(f"column of {path}", name, cells.columns)
    split = names.get("split")
    left_out = {names[name.lower()] for name in ignore} | {split}
    row_names = [name for name in cells.columns if _ROW_NAMES.fullmatch(name)]
    rest = [name for name in cells.columns if name not in left_out and name not in row_names]
    label = names[label.lower()] if label else _label_column(path, cells[rest])
    if passed := [name for name in row_names if name not in {label, *left_out}]:
        print(f"Left out of {path.name!r}, as they name its rows: {passed}", file=sys.stderr)
    if not (features := [name for name in rest if name != label]):
        raise ClbenchError(f"{path} has no column of numbers beside {label!r}.")
    for name in filter(None, [label, split]):
        if (empty := cells[name].isna() | (cells[name] == "")).any():
            raise ClbenchError(f"Row {empty.idxmax()} of {path} has no {name!r}.")
    x = np.stack([_numbers(path, cells[name], decimal) for name in features], 1)
    splits = cells[split].astype(str).str.lower().to_numpy() if split else None
    return Table(features, x, cells[label].to_numpy(), splits)


def _cells(path: Path) -> tuple[pd.DataFrame, str]:
    """Return the filled rows and columns, under the file's row numbers, and the decimal mark."""
    try:
        require_memory(_BYTES_PER_CHARACTER * path.stat().st_size, f"Reading {path}")
        text = from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
        if text is None:
            raise ValueError("it isn't text. Save it as CSV in UTF-8")
        file = io.StringIO(str(text), newline=None)
        delimiter, sample = _layout(list(islice(file, _SAMPLED_ROWS)))
        top, names = _header(sample)
        decimal = _decimal_mark([cell for row in sample[top:] for cell in row], delimiter)
        file.seek(0)
        cells = pd.read_csv(
            file,
            sep=delimiter,
            decimal=decimal,
            skiprows=top,
            header=None,
            names=range(max(map(len, sample))),
            index_col=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,  # "None" and "NA" are names of classes too.
            na_values=[""],
            low_memory=False,
        )
    except (OSError, ValueError, csv.Error) as problem:
        raise ClbenchError(f"Can't read {path}: {str(problem).strip()}.") from None
    cells.index += top + 1
    for column in cells.select_dtypes(exclude=["number", "bool"]):
        cells[column] = cells[column].map(_stripped, na_action="ignore")
    cells = cells.dropna(how="all").dropna(axis="columns", how="all")
    cells = cells.rename(columns=lambda place: names[place] if place < len(names) else "")
    if cells.empty:
        raise ClbenchError(f"{path} has no rows of data.")
    if not cells.columns.is_unique:
        twice = cells.columns[cells.columns.duplicated()][0]
        raise ClbenchError(f"{path} has two columns named {twice!r}.")
    return cells, decimal


def _stripped(cell: object) -> str | None:
    return str(cell).strip() or None


def _layout(lines: list[str]) -> tuple[str, list[list[str]]]:
    """Return the delimiter that cuts the most lines into equally many cells, and those cells."""

    def rows(delimiter: str) -> list[list[str]]:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return [[cell.strip() for cell in row] for row in reader]

    def agreeing(delimiter: str) -> int:
        widths = Counter(len(row) for row in rows(delimiter) if len(row) > 1)
        return max(widths.values(), default=0)

    if not agreeing(delimiter := max(_DELIMITERS, key=agreeing)):
        raise ValueError("it has no columns. Separate them by commas, semicolons or tabs")
    return delimiter, rows(delimiter)


def _header(rows: list[list[str]]) -> tuple[int, list[str]]:
    """Return how many rows precede the data, and the columns' names: without any, 1, 2, ..."""
    filled = [sum(map(bool, row)) for row in rows]
    if not any(filled):
        raise ValueError("it has no rows of data")
    usual = Counter(filter(None, filled)).most_common(1)[0][0]
    # A title has fewer cells than the rest. A header may lack that of the row names.
    whole = [count + (row[:1] == [""]) >= usual for count, row in zip(filled, rows, strict=True)]
    top, *below = [place for place, count in enumerate(filled) if count and whole[place]]
    first, *others = ([c for c in rows[place] if _NUMBER.fullmatch(c)] for place in [top, *below])
    counts_up = first == [str(number) for number in range(max(2, len(first)))]
    named = any(cell.lower() in LABEL_NAMES for cell in rows[top])
    if counts_up or named or len(first) < max([1, *map(len, others[:5])]):
        return top + 1, rows[top]
    return top, [str(number + 1) for number in range(len(rows[top]))]


def _decimal_mark(cells: list[str], delimiter: str) -> str:
    """1,234 alone decides nothing, unless semicolons show a country of decimal commas."""
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    commas = [cell for cell in numbers if "," in cell]
    if len(commas) <= sum("." in cell for cell in numbers):
        return "."
    return "," if delimiter == ";" or not all(map(_MAYBE_THOUSANDS.fullmatch, commas)) else "."


def _label_column(path: Path, cells: pd.DataFrame) -> str:
    named = [name for name in cells.columns if name.lower() in LABEL_NAMES]
    if "x" in cells.columns.str.lower():  # Then y is a coordinate.
        named = [name for name in named if name.lower() != "y"]
    text = [
        name
        for name in cells.select_dtypes(exclude="number").columns
        if not any(_NUMBER.match(str(cell)) for cell in cells[name].dropna().unique())
    ]
    if len(found := named or text) != 1:
        raise ClbenchError(
            f"Which column of {path} holds the classes? Give --set label=NAME, such as "
            f"{(found or list(cells.columns))[-1]!r}."
        )
    return found[0]


def _numbers(path: Path, column: "pd.Series[Any]", decimal: str) -> np.ndarray:
    values = column
    if column.dtype.kind not in "biuf":
        marks = {"\N{MINUS SIGN}": "-"} | ({",": ".", ".": "?"} if decimal == "," else {})
        values = column.astype(str).str.translate(str.maketrans(marks))
    x = pd.to_numeric(values, errors="coerce").to_numpy(np.float64)
    if (bad := ~np.isfinite(x)).any():
        row, cell = next(iter(column[bad].items()))
        held = "nothing" if pd.isna(cell) else repr(str(cell))
        raise ClbenchError(
            f"Row {row} of {path} has {held} under {column.name!r}, where a plain number such as "
            f"1234{decimal}5 belongs. Mend it, or leave the column out with --set ignore=NAME."
        )
    return x
