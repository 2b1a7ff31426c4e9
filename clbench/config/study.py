"""A study: scenarios x strategies x seeds x lists of values, from a TOML file."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from clbench.config.card import components
from clbench.config.spec import (
    Resolver,
    ScenarioLike,
    Spec,
    StrategyLike,
    combination_name,
    prefix_of,
    require_known,
)
from clbench.config.toml_files import read_toml
from clbench.errors import ClbenchError
from clbench.limits import require_runs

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

    @classmethod
    def of(
        cls,
        scenarios: list[ScenarioLike],
        strategies: list[StrategyLike],
        seeds: int | Collection[int] | None = None,
        tasks: int | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> Self:
        """From Python, plugins may also be classes and instances."""
        if isinstance(seeds, Collection):
            require_runs(len(seeds))
            seeds = list(map(int, seeds))
        try:
            block = cls(seeds=seeds, tasks=tasks, set=dict(settings or {}))
        except ValidationError as error:
            first = error.errors()[0]
            raise ClbenchError(f"Bad value for {first['loc'][0]}: {first['msg']}.") from None
        return block.model_copy(update={"scenarios": scenarios, "strategies": strategies})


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
    crosses, everywhere = [], set[str]()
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
            chosen = scenario in (given.scenarios or [scenario])
            if chosen and is_selected(strategy, given.strategies):
                lists = _swept(pair, study.set, block.set, given.set)
                crosses.append(_Cross(pair, lists, seeds, tasks))
        require_known(dict(_flat(block.set, known)), known)
        everywhere |= known
    require_known(dict(_flat(study.set | given.set, everywhere)), everywhere)
    if not crosses:
        raise ClbenchError("It has no run of that --scenario and --strategy.")
    require_runs(sum(cross.size() for cross in crosses))
    return distinct([spec for cross in crosses for spec in cross.specs()])


@dataclass(frozen=True)
class _Cross:
    """One scenario and strategy, under every combination of the listed values and every seed."""

    pair: Resolver
    lists: dict[str, list[Any]]
    seeds: int | list[int]
    tasks: int | None

    def size(self) -> int:
        seeds = len(self.seeds) if isinstance(self.seeds, list) else self.seeds
        return seeds * math.prod(map(len, self.lists.values()))

    def specs(self) -> Iterator[Spec]:
        for values in itertools.product(*self.lists.values()):
            spec = self.pair.resolve(dict(zip(self.lists, values, strict=True)), 0, self.tasks)
            for seed in self.seeds if isinstance(self.seeds, list) else range(self.seeds):
                yield replace(spec, seed=seed)


def is_selected(strategy: StrategyLike, wanted: Sequence[StrategyLike]) -> bool:
    names = [components(combination_name(own)) for own in (strategy, *wanted)]
    return not wanted or names[0] in names[1:]


def distinct(specs: Sequence[Spec]) -> list[Spec]:
    return list({(spec.key, spec.seed, spec.tasks): spec for spec in specs}.values())


def _swept(pair: Resolver, *tables: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return each setting's values. A list is one value only for a setting that takes a list."""
    lists = {}
    for key, value in (item for table in tables for item in _flat(table, set(pair.keys))):
        if not pair.key(key):
            continue
        if value == []:
            raise ClbenchError(f"The list of values for {key} is empty.")
        lists[prefix_of(key)] = value if isinstance(value, list) else [value]
        with suppress(ClbenchError):
            lists[prefix_of(key)] = list(pair.validated({key: value}).values())
    return lists


def _flat(table: Mapping[str, Any], known: set[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `si.c = 1` as a table within a table. A setting's own table stays whole."""
    for key, value in table.items():
        if isinstance(value, dict) and prefix_of(prefix + key) not in known:
            yield from _flat(value, known, f"{prefix}{key}.")
        else:
            yield prefix + key, value
