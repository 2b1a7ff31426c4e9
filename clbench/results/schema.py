"""The keys of `run.json`, and their types. docs/results.md explains each.

A new key is `NotRequired`, as stored runs lack it. Keys that aren't named here are kept unchecked.
"""

from functools import cache
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import AwareDatetime, Field, TypeAdapter, ValidationError

FORMAT = 1

Status = Literal["finished", "stopped", "running", "interrupted", "failed"]
Count = Annotated[int, Field(ge=0)]


class Timing(TypedDict):
    train_seconds: float
    eval_seconds: float
    steps: Count


class Curve(TypedDict):
    after_task: Count
    phase: str
    steps: list[Count]
    scores: list[float]
    seen: NotRequired[list[float]]


class Unit(TypedDict):
    percent: bool
    sign: Literal[-1, 1]
    """1 if higher is better."""


class Commit(TypedDict):
    commit: str
    modified: bool


class Resumption(TypedDict):
    """What a run was made by, up to a task after which other code went on with it."""

    after_task: Count
    numerics: int
    sources: dict[str, str]


class Record(TypedDict):
    format: int
    scenario: str
    strategy: str
    seed: Count
    status: Status
    error: str | None
    date: NotRequired[str]
    setting: Literal["task", "domain", "class"]
    metrics: dict[str, float | None]
    timing: Timing

    config: dict[str, Any]
    protocol: list[str]
    unhashed: NotRequired[list[str]]
    tuning: str | None
    departures: list[str]

    uses_task_ids: bool
    sees_all_tasks: bool
    resumable: bool
    parameters: Count
    trained_parameters: NotRequired[Count]
    network_bytes: NotRequired[Count]
    strategy_bytes: Count | None

    hash: str
    data: str
    numerics: NotRequired[int]
    sources: dict[str, str]
    setting_sources: NotRequired[dict[str, str]]
    undigested: NotRequired[list[str]]
    commits: NotRequired[dict[str, Commit]]
    resumed: NotRequired[list[Resumption]]
    executions: list[dict[str, Any]]
    engine: list[dict[str, Any]]

    measures: Annotated[list[str], Field(min_length=1)]
    units: NotRequired[dict[str, Unit]]
    checksums: NotRequired[dict[str, float]]
    stream_length: Count
    planned: NotRequired[Count]
    tasks: list[str]
    classes: NotRequired[list[dict[str, Any]]]
    order: list[Count]
    untrained: list[float | None]
    curves: list[Curve]
    abandoned: NotRequired[list[dict[str, Any]]]
    class_accuracy: NotRequired[list[dict[str, float]]]
    frames_per_step: NotRequired[Count]


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def problem(record: dict[str, Any]) -> str | None:
    """Return the first way in which a record departs from the schema."""
    try:
        _adapter(Record).validate_python(record, strict=True)
        if "date" in record:
            _adapter(AwareDatetime).validate_python(record["date"])
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "date"
        return f"it has no {key!r}" if first["type"] == "missing" else f"{key}: {first['msg']}"
    if not len(record["untrained"]) == len(record["tasks"]) == max(record["order"], default=-1) + 1:
        return "its order, tasks and untrained scores don't match"
    if missing := [key for key in record["protocol"] if key not in record["config"]]:
        return f"its config has no {missing[0]!r}"
    if "average_accuracy" not in record["metrics"]:
        return "its metrics have no 'average_accuracy'"
    return None
