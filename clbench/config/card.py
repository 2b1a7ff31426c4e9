"""A scenario's card: the TOML file with its tuned values and its published numbers."""

import math
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from clbench.config import plugins
from clbench.config.toml_files import read_toml
from clbench.core import settings
from clbench.core.scenario import Scenario
from clbench.errors import ClbenchError, unknown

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
    """Who tuned this very combination, and how. Without it, its strengths count as untuned.
    They do so too under any protocol but the defaults, with `when` and the shipped values."""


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


@cache
def card_of(scenario: type[Scenario]) -> Card:
    """A subclass inherits tuned values, but not published numbers: it is another protocol."""
    if scenario.card is None:
        return Card()
    if "card" not in vars(scenario):
        inherited = card_of(next(base for base in scenario.__mro__ if "card" in vars(base))).tuned
        return Card(tuned=[entry.model_copy(update={"source": ""}) for entry in inherited])
    card = read_toml(Path(scenario.card), Card)
    try:
        entries: list[Tuned | Published | Drift] = [*card.tuned, *card.published, *card.drift]
        for entry in entries:
            _require_installed(entry.strategy)
        return card.model_copy(update={"tuned": [_typed(e, scenario) for e in card.tuned]})
    except ClbenchError as error:
        raise ClbenchError(f"{scenario.card}: {error}") from None


def _require_installed(combination: str) -> None:
    """A misspelt name would match no run, and so give the defaults in silence."""
    registered = plugins.registered("strategy")
    for name in components(combination):
        if ":" not in name and name not in registered:
            raise unknown("strategy", name, registered)
        # A class is looked for only in a module that is in use, as others may be slow or absent.
        family = name.partition(":")[0]
        module = registered[family][0].module if family in registered else family
        if ":" in name and module in sys.modules:
            plugins.load("strategy", name)


def _typed(entry: Tuned, scenario: type[Scenario]) -> Tuned:
    """Check `when` against the settings of the scenario and of the entry's own strategies."""
    owners = {name.rpartition(":")[2]: name for name in components(entry.strategy)}
    when = {}
    for key, value in entry.when.items():
        prefix, _, name = key.rpartition(".")
        if prefix and prefix not in owners:
            raise ClbenchError(f"`when` names {key}, and {entry.strategy} has no {prefix}.")
        plugin = plugins.load("strategy", owners[prefix]) if prefix else scenario
        if name not in settings.options(plugin):
            raise unknown("setting in `when`", name, settings.options(plugin))
        when[key] = settings.validate(plugin, name, value, key)
    return entry.model_copy(update={"when": when})
