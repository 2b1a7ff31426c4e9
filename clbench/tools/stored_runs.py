"""Gather stored runs, and tell the versions of the code that made them apart."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path

from clbench.config.stored import completed
from clbench.errors import ClbenchError
from clbench.results import Result, load_all

RunsLike = str | Path | Result | Iterable[str | Path | Result]

_UNDATED = datetime.min.replace(tzinfo=UTC)


def gather(runs: RunsLike) -> tuple[list[Result], list[str]]:
    """Return the runs in today's terms, and why any other file was passed over."""
    found: list[Result] = []
    errors: list[ClbenchError] = []
    for one in [runs] if isinstance(runs, str | Path | Result) else runs:
        found += [one] if isinstance(one, Result) else load_all(one, skip=errors.append)
    if not found:
        raise errors[0] if errors else ClbenchError("No runs were given.")
    distinct = {(run.folder.absolute(), run.visits): run for run in found}
    return [completed(run) for run in distinct.values()], [str(error) for error in errors]


def written(runs: Iterable[Result]) -> datetime:
    """Return the latest date among some runs. File times never count: copying changes them."""
    return max(run.date or _UNDATED for run in runs)


def one_per_seed(runs: Iterable[Result]) -> list[Result]:
    """Of a seed's copies, keep the latest."""
    latest = {run.seed: run for run in sorted(runs, key=lambda r: (written([r]), str(r.folder)))}
    return [latest[seed] for seed in sorted(latest)]


def brought_in(run: Result) -> dict[str, str]:
    """Return a digest for each setting that names a file or some code."""
    return run.record.get("setting_sources", {})


def version_of(run: Result) -> tuple[object, ...]:
    return run.numerics, *sorted(run.record["sources"].items()), *sorted(brought_in(run).items())


def versions(
    runs: Iterable[Result], version: Callable[[Result], tuple[object, ...]] = version_of
) -> list[list[Result]]:
    """Group runs by the code that made them, with the newest first."""
    groups = defaultdict(list)
    for run in runs:
        groups[version(run)].append(run)
    return sorted(groups.values(), key=lambda own: (written(own), version(own[0])), reverse=True)


def newest(groups: list[list[Result]]) -> list[list[Result]]:
    """Return the first of `versions`, and any that no date sets behind it."""
    latest = written(groups[0])
    return [group for group in groups if written(group) == latest]


def version_name(runs: list[Result]) -> str:
    """Name a version by the time of its latest run in UTC, or else by its digests."""
    if (date := written(runs)) != _UNDATED:
        return f"{date:%Y-%m-%dT%H:%M:%S}"
    return "undated-" + "".join(
        digest[:3] for _, digest in sorted(runs[0].record["sources"].items())
    )
