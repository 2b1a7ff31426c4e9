"""Tune several methods alike."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from clbench.config.spec import (
    Resolver,
    ScenarioLike,
    StrategyLike,
    listed,
    prefix_of,
    require_known,
)
from clbench.config.study import Block, Study
from clbench.errors import ClbenchError, require_extra, unknown
from clbench.tools.tune.search import Budget, Search, Trial
from clbench.tools.tune.space import Axis, parse_axis
from clbench.tools.tune.winners import Winner, add_to_study
from clbench.ui.tables import Table, pairs

_SAMPLED_TRIALS = 20


@dataclass(frozen=True, repr=False)
class Tuning:
    """What `tune` found. Give it to `run_all` to score the winners on test data."""

    winners: list[Winner]
    path: Path
    """The study file, which also holds the winners of earlier calls."""
    asked: list[tuple[ScenarioLike, StrategyLike]]
    """Each winner's plugins, as they were given."""

    @property
    def best(self) -> pd.DataFrame:
        """A row for each scenario and strategy, with the winning values."""
        return pd.DataFrame(_row(winner.search, winner.trial) for winner in self.winners)

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each trial."""
        searches = (winner.search for winner in self.winners)
        return pd.DataFrame(_row(search, trial) for search in searches for trial in search.trials)

    def study(self) -> Study:
        """Unlike the file, this can hold classes, instances and data sets."""
        blocks = [
            Block.of([scenario], [strategy], settings=winner.settings)
            for (scenario, strategy), winner in zip(self.asked, self.winners, strict=True)
        ]
        return Study(runs=blocks)

    def _table(self) -> Table:
        rows = [
            {
                "scenario": winner.search.scenario,
                "strategy": winner.search.strategy,
                "best values": pairs(winner.trial.point),
                "average": f"{winner.trial.score:.4f}",
                "trials": str(len(winner.search.trials)),
            }
            for winner in self.winners
        ]
        notes = [note for winner in self.winners for note in winner.notes()]
        return Table("The winners, on validation data", rows, list(rows[0])[:3], notes)

    def _repr_html_(self) -> str:
        return self._table().html()

    def __repr__(self) -> str:
        return self._table().text()


def _row(search: Search, trial: Trial) -> dict[str, Any]:
    names = {"scenario": search.scenario, "strategy": search.strategy}
    return names | {"state": trial.state, "score": trial.score} | trial.point


def tune(
    scenarios: ScenarioLike | Sequence[ScenarioLike],
    strategies: StrategyLike | Sequence[StrategyLike],
    *,
    params: Mapping[str, Any] | None = None,
    search: str | None = None,
    trials: int | None = None,
    seeds: int = 1,
    prune: bool = False,
    tasks: int | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    engine: str = "auto",
    data_dir: str | Path | None = None,
    out: str | Path = "results/tuning",
    threads: int | None = None,
    jobs: int | None = None,
    quiet: bool = False,
) -> Tuning:
    """Search each strategy's strengths on validation data, as `clbench tune` does. It resumes.

    Each declared `grid` is searched, unless `settings` fixes it, and so is each of `params`: a list
    of values, or a range as "low:high". `search` is "grid" or "sampled", which `trials` implies.
    """
    if search not in (None, "grid", "sampled"):
        raise unknown("search", str(search), ("grid", "sampled"))
    if search == "grid" and trials:
        raise ClbenchError("A grid has as many trials as points. Only a sampled search takes more.")
    if seeds < 1 or (trials is not None and trials < 1):
        raise ClbenchError("A search needs at least one seed and one trial.")
    if sampled := trials or (_SAMPLED_TRIALS if search == "sampled" else None):
        require_extra("tune", "optuna")
    choices = {"out": out, "data_dir": data_dir, "device": device, "engine": engine}
    budget = Budget(seeds, tasks, sampled, prune, choices | {"threads": threads}, jobs, quiet)
    asked = list(itertools.product(listed(scenarios), listed(strategies)))
    tuning = Tuning([], Path(out).expanduser() / "best.toml", asked)
    for own in _searches(
        [Resolver(*pair) for pair in asked], dict(settings or {}), params or {}, budget
    ):
        own.run()
        tuning.winners.append(winner := Winner.of(own))
        if winner.block:
            add_to_study(tuning.path, winner.block)
    return tuning


def _searches(
    resolvers: Sequence[Resolver], fixed: dict[str, Any], params: Mapping[str, Any], budget: Budget
) -> list[Search]:
    """Check every search before any trains."""
    if "score_on" in params or fixed.pop("score_on", "validation") != "validation":
        raise ClbenchError("Tuning always scores on validation data, so score_on can't be set.")
    require_known([*fixed, *params], {key for pair in resolvers for key in pair.keys})
    found = []
    for pair in resolvers:
        asked = {
            prefix_of(key): parse_axis(values, partial(_convert, pair, prefix_of(key)))
            for key, values in params.items()
            if pair.key(key)
        }
        own = {prefix_of(key): value for key, value in fixed.items() if pair.key(key)}
        grids = pair.resolve(own | {key: axis.values[0] for key, axis in asked.items()}).grids()
        axes = {
            key: Axis.of_grid([_convert(pair, key, value) for value in values])
            for key, values in grids.items()
            if key not in own
        } | asked
        found.append(Search(pair, own, axes, budget))
    if not any(search.axes for search in found):
        raise ClbenchError(
            "There is nothing to tune. Give --param NAME=a,b,c or NAME=low:high, or declare a "
            "strength with clbench.option(..., grid=...)."
        )
    return found


def _convert(pair: Resolver, key: str, value: Any) -> Any:
    return pair.validated({key: value})[key]
