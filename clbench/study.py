"""A study: scenarios x strategies x seeds x lists of values, from a TOML file."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt

from clbench.errors import ClbenchError
from clbench.spec import Spec, components, cross
from clbench.toml_files import read_toml

Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Block(BaseModel):
    """One cross. Whatever it leaves out comes from the top of the file."""

    model_config = ConfigDict(extra="forbid", strict=True)

    scenarios: Names = []
    strategies: Names = []
    seeds: PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    tasks: PositiveInt | None = None
    set: dict[str, Any] = {}

    def over(self, base: "Block") -> "Block":
        merged = {key: getattr(self, key) or getattr(base, key) for key in Block.model_fields}
        merged["set"] = dict(_flat(base.set)) | dict(_flat(self.set))
        return Block(**merged)


class Study(Block):
    runs: list[Block] = []


def read_study(path: Path, overrides: Block) -> list[Spec]:
    """Return a study's runs. `overrides` comes from the command line, and wins."""
    study = read_toml(path, Study)
    blocks = [overrides.over(block.over(study)) for block in study.runs or [study]]
    try:
        return expand(blocks)
    except ClbenchError as error:
        raise type(error)(f"{path}: {error}") from None


def expand(blocks: Sequence[Block]) -> list[Spec]:
    """Resolve every run. Each setting goes to the runs that have it, and some run must."""
    crosses = []
    for block in blocks:
        if not (block.scenarios and block.strategies):
            raise ClbenchError(f"No {'strategies' if block.scenarios else 'scenarios'} are named.")
        seeds = block.seeds if isinstance(block.seeds, list) else range(block.seeds or 1)
        lists = {key: v if isinstance(v, list) else [v] for key, v in _flat(block.set)}
        if empty := [key for key, values in lists.items() if not values]:
            raise ClbenchError(f"The list of values for {empty[0]} is empty.")
        sweep = [dict(zip(lists, v, strict=True)) for v in itertools.product(*lists.values())]
        crosses.append((block.scenarios, block.strategies, seeds, sweep, block.tasks))
    return distinct(cross(crosses))


def distinct(specs: Sequence[Spec]) -> list[Spec]:
    def key(spec: Spec) -> object:
        config = json.dumps(spec.config())
        return spec.scenario_name, components(spec.strategy_name), config, spec.seed, spec.tasks

    return list({key(spec): spec for spec in specs}.values())


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `si.c = 1` as a table within a table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
