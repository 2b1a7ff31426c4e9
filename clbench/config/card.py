"""A scenario's card: the TOML file with its tuned values and its published numbers."""

import math
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from clbench.config.toml_files import read_toml
from clbench.core.scenario import Scenario

Tier = Literal["ci", "nightly", "full"]

_STANDARD_ERRORS = 3
_LEAST_TOLERANCE = 0.3


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Tuned(_Table):
    """Values for every combination that includes `strategy`. The most specific entry wins."""

    strategy: str
    when: dict[str, Any] = {}
    """Settings under which the entry applies."""
    values: dict[str, Any]
    source: str = ""
    """Who tuned this very combination, and how. Without it, its strengths count as untuned."""


class KnownMiss(_Table):
    """A published number that we are on record as missing."""

    percent: float
    cause: str
    noise: float = _LEAST_TOLERANCE
    """How much further off a later run may land, in points, before it counts as worse."""


class Published(_Table):
    """A paper's average accuracy, in percent, after some tasks."""

    strategy: str
    after_tasks: int = Field(ge=1)
    settings: dict[str, Any] = {}
    """Where the row's protocol differs from the scenario's defaults."""
    percent: float
    source: str
    note: str = ""
    tolerance: float | None = None
    """Two-sided, in points. Give this, or `sd` or `sem` with the number of `runs` behind it."""
    sd: float | None = None
    sem: float | None = None
    runs: int = Field(1, ge=1)
    reason: str
    """Where the tolerance or the spread comes from."""
    tier: Tier = "full"
    seeds: int = Field(1, ge=1)
    """How many seeds `clbench verify` trains."""
    hours: float | None = Field(None, gt=0)
    """An estimate of what one seed takes on one CPU core."""
    miss: KnownMiss | None = None

    @model_validator(mode="after")
    def _has_one_spread(self) -> Self:
        if [self.tolerance, self.sd, self.sem].count(None) != 2:
            raise ValueError("give exactly one of tolerance, sd and sem")
        return self

    def tolerance_for(self, seeds: int) -> float:
        """Return the fixed tolerance, or three standard errors of the difference of the means."""
        if self.tolerance is not None:
            return self.tolerance
        sd = self.sd or (self.sem or 0) * math.sqrt(self.runs)
        return max(_LEAST_TOLERANCE, _STANDARD_ERRORS * sd * math.sqrt(1 / self.runs + 1 / seeds))


class Drift(_Table):
    """How much of a reference run to retrain, and how far it may land from it, in points."""

    strategy: str
    settings: dict[str, Any] = {}
    tasks: int = Field(ge=1)
    tolerance: float
    reason: str


class Card(_Table):
    data: str | None = None
    """The fingerprint of the data behind the published numbers."""
    tuned: list[Tuned] = []
    published: list[Published] = []
    drift: list[Drift] = []

    def tuned_for(self, strategies: Iterable[str], settings: Mapping[str, Any]) -> list[Tuned]:
        """Return the entries that apply, with the most specific last."""
        entries = [
            entry
            for entry in self.tuned
            if components(entry.strategy) <= set(strategies)
            and all(settings.get(key) == value for key, value in entry.when.items())
        ]
        return sorted(entries, key=lambda e: (len(components(e.strategy)), len(e.when)))


def components(strategy: str) -> frozenset[str]:
    return frozenset(part.strip() for part in strategy.split("+"))


def card_of(scenario: type[Scenario]) -> Card:
    """A subclass inherits tuned values, but not published numbers: it is another protocol."""
    if scenario.card is None:
        return Card()
    card = _read(Path(scenario.card))
    if "card" in vars(scenario):
        return card
    return Card(tuned=[entry.model_copy(update={"source": ""}) for entry in card.tuned])


@cache
def _read(path: Path) -> Card:
    return read_toml(path, Card)
