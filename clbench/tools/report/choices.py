"""What the author of a report chooses: its methods, its columns and its look."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from clbench.config.card import components
from clbench.config.spec import StrategyLike, combination_name, prefix_of
from clbench.errors import ClbenchError, unknown
from clbench.results import Result
from clbench.tools.report.methods import SPREADS
from clbench.ui.tables import pairs

COLUMN_WIDTH = 3.25
_WIDTHS = 2, 20


@dataclass(frozen=True)
class Selector:
    """Names a method: `xdg+si`, or `si si.c=0.1 code=2027-01-04 as SI`."""

    strategy: str
    settings: dict[str, str]
    name: str = ""

    @classmethod
    def of(cls, method: StrategyLike) -> "Selector":
        what, _, name = combination_name(method).partition(" as ")
        words = what.split()
        strategy = "".join(word for word in words if "=" not in word)
        settings = (word.partition("=") for word in words if "=" in word)
        return cls(strategy, {key: value for key, _, value in settings}, name.strip())

    def __str__(self) -> str:
        return f"{self.strategy} {pairs(self.settings)}".strip()

    def names(self, run: Result) -> bool:
        """A class goes by `Class` as well as by `module:Class`."""
        own = components(run.strategy)
        return components(self.strategy) in (own, frozenset(map(prefix_of, own)))

    def matches(self, run: Result, code: str) -> bool:
        """A version's `code` is a time, and any start of it will do."""
        return self.names(run) and all(
            code.startswith(text) if key == "code" else _reads_as(text, run.config, key)
            for key, text in self.settings.items()
        )


def _reads_as(text: str, config: dict[str, object], key: str) -> bool:
    with suppress(ValueError):
        if key in config and json.loads(text.lower()) == config[key]:
            return True
    return key in config and text == str(config[key])


@dataclass(frozen=True)
class Choices:
    methods: Sequence[Selector] = ()
    """In the order of the rows. With none, every method is shown, best first."""
    baseline: Selector | None = None
    metrics: Sequence[str] = ()
    spread: str = "se"
    all_versions: bool = False
    titles: bool = False
    width: float = COLUMN_WIDTH

    def __post_init__(self) -> None:
        if self.spread not in SPREADS:
            raise unknown("spread", self.spread, SPREADS)
        if not _WIDTHS[0] <= self.width <= _WIDTHS[1]:
            raise ClbenchError("A figure's width is in inches, from {} to {}.".format(*_WIDTHS))

    def require_among(self, runs: Sequence[Result], codes: Sequence[str]) -> None:
        """A misspelt choice would otherwise drop a row, or go unused, in silence."""
        asked = [("method", selector) for selector in self.methods]
        for kind, selector in asked + ([("baseline", self.baseline)] if self.baseline else []):
            if not any(map(selector.names, runs)):
                raise unknown(kind, selector.strategy, {run.strategy for run in runs})
            if not any(map(selector.matches, runs, codes)):
                raise ClbenchError(
                    f"No run of {selector.strategy} has {pairs(selector.settings)}. A report with "
                    "--all-versions shows what there is."
                )
