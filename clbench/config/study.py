"""A study: scenarios x strategies x seeds x lists of values, from a TOML file."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt

from clbench.config.card import components
from clbench.config.spec import Resolver, Spec, prefix_of, require_known
from clbench.config.toml_files import read_toml
from clbench.errors import ClbenchError

Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Searched(BaseModel):
    """How `clbench tune` found a block's values. It changes no run."""

    model_config = ConfigDict(extra="forbid", strict=True)

    settings: list[str] = []
    tasks: PositiveInt | None = None


class Block(BaseModel):
    """One cross. Whatever it leaves out comes from the top of the file."""

    model_config = ConfigDict(extra="forbid", strict=True)

    scenarios: Names = []
    strategies: Names = []
    seeds: PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    tasks: PositiveInt | None = None
    set: dict[str, Any] = {}
    searched: Searched | None = None


class Study(Block):
    runs: list[Block] = []


def read_study(path: Path, given: Block) -> list[Spec]:
    study = read_toml(path, Study)
    try:
        return expand(study, given)
    except ClbenchError as error:
        raise type(error)(f"{path}: {error}") from error.__cause__


def expand(study: Study, given: Block) -> list[Spec]:
    """Resolve every run. Each setting goes to the runs that have it, and some run must.

    `given` is the command line. Its values win, and its names select among the study's.
    """
    specs, everywhere = [], set[str]()
    for block in study.runs or [Block()]:
        scenarios = block.scenarios or study.scenarios or given.scenarios
        strategies = block.strategies or study.strategies or given.strategies
        if not (scenarios and strategies):
            raise ClbenchError(f"No {'strategies' if scenarios else 'scenarios'} are named.")
        seeds = given.seeds or block.seeds or study.seeds or 1
        tasks, known = given.tasks or block.tasks or study.tasks, set[str]()
        for scenario, strategy in itertools.product(scenarios, strategies):
            pair = Resolver(scenario, strategy)
            known.update(pair.keys)
            if scenario in (given.scenarios or [scenario]) and (
                strategies is given.strategies or is_selected(strategy, given.strategies)
            ):
                own = [
                    pair.resolve(v, 0, tasks) for v in _sweep(pair, study.set, block.set, given.set)
                ]
                numbers = seeds if isinstance(seeds, list) else range(seeds)
                specs += [replace(spec, seed=seed) for spec in own for seed in numbers]
        require_known(dict(_flat(block.set, known)), known)
        everywhere |= known
    require_known(dict(_flat(study.set | given.set, everywhere)), everywhere)
    if not specs:
        raise ClbenchError("It has no run of that --scenario and --strategy.")
    return distinct(specs)


def is_selected(strategy: str, wanted: Sequence[str]) -> bool:
    return not wanted or components(strategy) in map(components, wanted)


def distinct(specs: Sequence[Spec]) -> list[Spec]:
    return list({(spec.key, spec.seed, spec.tasks): spec for spec in specs}.values())


def _sweep(pair: Resolver, *tables: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Cross the lists of values. A list is one value only for a setting that takes a list."""
    lists = {}
    for key, value in (item for table in tables for item in _flat(table, set(pair.keys))):
        if not pair.key(key):
            continue
        if value == []:
            raise ClbenchError(f"The list of values for {key} is empty.")
        lists[prefix_of(key)] = value if isinstance(value, list) else [value]
        with suppress(ClbenchError):
            lists[prefix_of(key)] = list(pair.validated({key: value}).values())
    return [dict(zip(lists, v, strict=True)) for v in itertools.product(*lists.values())]


def _flat(table: Mapping[str, Any], known: set[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `si.c = 1` as a table within a table. A setting's own table stays whole."""
    for key, value in table.items():
        if isinstance(value, dict) and prefix_of(prefix + key) not in known:
            yield from _flat(value, known, f"{prefix}{key}.")
        else:
            yield prefix + key, value
