"""Tune several combinations alike, and write the winners as a study."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w

from clbench.config.card import components
from clbench.config.spec import Resolver, prefix_of, require_known
from clbench.config.study import Block, Study
from clbench.config.toml_files import read_toml
from clbench.errors import ClbenchError
from clbench.files import write_atomically
from clbench.runs.execution import Execution
from clbench.tools.tune.search import Search, Trial
from clbench.tools.tune.space import Axis, parse_axis
from clbench.ui.tables import Table


def searches(
    pairs: Sequence[Resolver],
    fixed: Mapping[str, str],
    ranges: Mapping[str, str],
    seeds: int,
    tasks: int | None,
    execution: Execution,
) -> list[Search]:
    """Each pair searches its declared strengths, less the `fixed` ones, and its `ranges`."""
    if "score_on" in ranges or fixed.get("score_on", "validation") != "validation":
        raise ClbenchError("Tuning always scores on validation data, so score_on can't be set.")
    require_known([*fixed, *ranges], {key for pair in pairs for key in pair.keys})
    found = []
    for pair in pairs:
        own = {prefix_of(key): value for key, value in fixed.items() if pair.key(key)}
        asked = {
            prefix_of(key): parse_axis(text, partial(_convert, pair, prefix_of(key)))
            for key, text in ranges.items()
            if pair.key(key)
        }
        grids = pair.resolve(own | {key: axis.values[0] for key, axis in asked.items()}).grids()
        axes = {
            key: Axis.of_grid([_convert(pair, key, value) for value in values])
            for key, values in grids.items()
            if key not in own
        } | asked
        found.append(Search(pair, own, axes, seeds, tasks, execution))
    if not any(search.axes for search in found):
        raise ClbenchError(
            "There is nothing to tune. Give --param NAME=a,b,c or NAME=low:high, or declare a "
            "strength with clbench.option(..., grid=...)."
        )
    return found


def _convert(pair: Resolver, key: str, value: Any) -> Any:
    return pair.validated({key: value})[key]


def winner(search: Search, trials: Sequence[Trial]) -> Trial:
    if not (complete := [trial for trial in trials if trial.state == "complete"]):
        raise ClbenchError(
            f"Every trial of {search.spec(trials[0].point, 0).strategy_name} failed."
        )
    return max(complete, key=lambda trial: trial.score or 0.0)


def table(search: Search, trials: Sequence[Trial]) -> Table:
    best, spec = winner(search, trials), search.spec(trials[0].point, 0)
    rows = [
        {key: str(value) for key, value in trial.point.items()}
        | {
            "average": ""
            if trial.score is None
            else f"{'< ' * (trial.state == 'pruned')}{trial.score:.4f}"
        }
        | {"state": "best" if trial is best else trial.state}
        for trial in sorted(trials, key=lambda trial: list(trial.point.values()))
    ]
    at_an_end = [
        f"The best {key} is at an end of its range. Try a wider one with --param."
        for key, axis in search.axes.items()
        if len(axis.values) > 2
        and axis.continuous
        and best.point[key] in (min(axis.values), max(axis.values))
    ]
    title = f"{spec.scenario_name} {spec.strategy_name}, on validation data"
    return Table(title, rows, ["state"], at_an_end)


def add_to_study(path: Path, search: Search, trial: Trial) -> None:
    """Put a winner into a study that scores on test data. Other pairs and protocols stay."""
    spec, chosen = search.spec(trial.point, 0), (search.fixed | trial.point).keys() - {"score_on"}
    values = {key: value for key, value in spec.config().items() if key in chosen}
    new = Block(scenarios=[spec.scenario_name], strategies=[spec.strategy_name], set=values)
    earlier = read_toml(path, Study).runs if path.exists() else []

    def subject(block: Block) -> object:
        protocol = {k: v for k, v in block.set.items() if "." not in k and k not in search.axes}
        return block.scenarios, [components(name) for name in block.strategies], protocol

    others = [block for block in earlier if subject(block) != subject(new)]
    blocks = [block.model_dump(exclude_defaults=True) for block in (*others, new)]
    header = "# The winners of `clbench tune`. Give this file to `clbench run`.\n\n"
    write_atomically(path, header + tomli_w.dumps({"runs": blocks}))
