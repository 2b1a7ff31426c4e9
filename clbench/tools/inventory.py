"""List stored runs, and delete them."""

import json
import shutil
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from clbench import results
from clbench.config.card import components
from clbench.config.stored import changed_code, completed
from clbench.core.numerics import NUMERICS
from clbench.errors import ClbenchError
from clbench.files import unwritable
from clbench.locks import Lock
from clbench.results import Result
from clbench.runs.job import LOCK
from clbench.runs.restore import spec_of
from clbench.ui.tables import Table, pairs

_MADE_BY = ("scenario", "config", "numerics", "sources", "setting_sources")
_OWN_FILES = (
    "checkpoint*.safetensors",
    "model-*.safetensors",
    "matrix.csv",
    "matrix-*.csv",
    ".*.partial",
    "run.json",
)


@dataclass
class Entry:
    folder: Path
    state: str
    result: Result | None
    changes: list[str] | None = None
    """Why today's code gives another identity; None where that can't be told."""
    note: str = ""


def select(
    root: Path, scenarios: Collection[str], strategies: Collection[str], states: Collection[str]
) -> list[Entry]:
    """An empty filter selects all. Another program's `run.json` is never selected."""
    entries, combinations = [], [components(name) for name in strategies]
    compared: dict[str, tuple[list[str] | None, str]] = {}
    for folder in results.folders(root):
        try:
            result = completed(results.read(folder))
        except ClbenchError as error:
            if not (scenarios or strategies) and _is_damaged_run(folder, error):
                entries.append(Entry(folder, "damaged", None, note=str(error)))
            continue
        if scenarios and result.scenario not in scenarios:
            continue
        if strategies and components(result.strategy) not in combinations:
            continue
        made_by = [result.record.get(key) for key in _MADE_BY]
        if (key := json.dumps(made_by)) not in compared:
            compared[key] = _compare(result)
        entries.append(entry := Entry(folder, _state(result), result, *compared[key]))
        try:
            result.check()
        except ClbenchError as error:
            entry.state, entry.note = "damaged", str(error)
    return [entry for entry in entries if not states or entry.state in states]


def _is_damaged_run(folder: Path, error: ClbenchError) -> bool:
    return isinstance(error, results.Damaged) and (folder / "matrix.csv").exists()


def _state(result: Result) -> str:
    if result.status != "running":
        return result.status
    with suppress(ClbenchError):  # In a read-only folder, the lock can't be tried.
        if (lock := Lock(result.folder / LOCK)).acquire(blocking=False):
            lock.release()
            return "killed"
    return "running"


def _compare(result: Result) -> tuple[list[str] | None, str]:
    if result.numerics != NUMERICS:
        return ["another clbench made it"], ""
    if "resumed" in result.record:
        return ["other code began it"], ""
    try:
        spec = spec_of(result, needs_data=False)
        return changed_code(result, spec, spec.sources()), ""
    except ClbenchError as error:
        return None, str(error)


def table(root: Path, entries: Sequence[Entry]) -> Table:
    seen: dict[object, set[str]] = defaultdict(set)
    for own in filter(None, (entry.result for entry in entries)):
        for key, value in own.config.items():
            seen[own.scenario, components(own.strategy), key].add(str(value))
    rows = []
    for entry in entries:
        row = {"folder": str(entry.folder), "state": entry.state}
        if run := entry.result:
            date = run.date or datetime.fromtimestamp((run.folder / "run.json").stat().st_mtime)
            score, kind = run.metrics["average_accuracy"], (run.scenario, components(run.strategy))
            row |= {
                "tasks": f"{run.visits}/{run.record['stream_length']}",
                "date": f"{date.astimezone():%Y-%m-%d %H:%M}",
                "score": ""
                if score is None
                else f"{score:.2%}"
                if run.in_percent
                else f"{score:.4g}",
                "identity today": _verdict(entry),
                "settings": pairs({k: v for k, v in run.config.items() if len(seen[*kind, k]) > 1}),
            }
        rows.append(row)
    words = ["folder", "state", "date", "identity today", "settings"]
    notes = list(dict.fromkeys(entry.note for entry in entries if entry.note))
    return Table(f"Runs in {root}", rows, words, notes)


def _verdict(entry: Entry) -> str:
    if entry.changes is None:
        return "unknown"
    return f"other: {'; '.join(entry.changes)}" if entry.changes else "same"


def delete(folder: Path) -> bool:
    """Delete a run unless it is running. Whatever else a user keeps in its folder stays."""
    if not (lock := Lock(folder / LOCK)).acquire(blocking=False):
        return False
    try:
        shutil.rmtree(folder / "tensorboard", ignore_errors=True)
        for pattern in _OWN_FILES:
            for path in folder.glob(pattern):
                path.unlink()
    except OSError as error:
        raise unwritable(folder, error) from None
    finally:
        lock.release()
    (folder / LOCK).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
    return True
