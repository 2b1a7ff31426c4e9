"""A search's winner, and the study that holds the winners."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tomli_w

from clbench.config.card import components
from clbench.config.spec import Resolver
from clbench.config.study import Block, Searched, Study
from clbench.config.toml_files import read_toml
from clbench.errors import ClbenchError
from clbench.files import write_atomically
from clbench.locks import locked
from clbench.tools.tune.search import Search, Trial
from clbench.ui.tables import Table

_HEADER = "# The winners of `clbench tune`. Give this file to `clbench run`.\n\n"


@dataclass(frozen=True)
class Winner:
    search: Search
    trial: Trial

    @classmethod
    def of(cls, search: Search) -> "Winner":
        if not (scored := [trial for trial in search.trials if trial.score is not None]):
            states = " or ".join(sorted({trial.state for trial in search.trials}))
            raise ClbenchError(f"Every trial of {search.strategy} {states}. Try other values.")
        return cls(search, max(scored, key=lambda trial: trial.score or 0.0))

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.search.fixed, **self.trial.point}

    def table(self) -> Table:
        """Show every trial of the search."""
        rows = [
            {key: str(value) for key, value in trial.point.items()}
            | {"average": "" if trial.score is None else f"{trial.score:.4f}"}
            | {"state": "best" if trial is self.trial else trial.state}
            for trial in sorted(self.search.trials, key=_place)
        ]
        title = f"{self.search.scenario} {self.search.strategy}, on validation data"
        return Table(title, rows, ["state"], self.notes())

    def notes(self) -> list[str]:
        name, found = self.search.strategy, []
        for key, axis in self.search.axes.items():
            if axis.is_end(self.trial.point[key]):
                found.append(
                    f"The best {key} of {name} is at an end of its range. Try a wider one."
                )
        if any(trial.state == "pruned" for trial in self.search.trials):
            found.append(f"Some trials of {name} were pruned, and one of them might have won.")
        if not self.block:
            found.append(f"best.toml lacks {name}, as a file can't hold its Python objects.")
        return found

    @cached_property
    def block(self) -> Block | None:
        """Return the winner as a study's block, if names and plain values can stand for it."""
        search = self.search
        spec = search.pair.resolve(self.settings)
        with suppress(ClbenchError, TypeError):
            by_name = Resolver(search.scenario, search.strategy)
            given = {key: value for key, value in spec.config().items() if key in self.settings}
            # An instance brings values of its own.
            usual = by_name.resolve(given).config()
            given |= {key: value for key, value in spec.config().items() if value != usual[key]}
            tomli_w.dumps(given)
            if "<Python objects>" not in given.values() and by_name.resolve(given).key == spec.key:
                searched = Searched(settings=list(search.axes), tasks=search.shortened)
                names = {"scenarios": [search.scenario], "strategies": [search.strategy]}
                return Block.model_validate(names | {"set": given, "searched": searched})
        return None


def _place(trial: Trial) -> list[tuple[float, str]]:
    """Numbers sort by size, and anything else by its text."""
    return [(v, "") if isinstance(v, int | float) else (0, str(v)) for v in trial.point.values()]


def add_to_study(path: Path, new: Block) -> None:
    """A winner replaces only that of the same pair, length and fixed settings."""

    def subject(block: Block) -> object:
        searched = block.searched or new.searched or Searched()
        fixed = {key: value for key, value in block.set.items() if key not in searched.settings}
        return block.scenarios, list(map(components, block.strategies)), fixed, searched.tasks

    with locked(path.with_name(f".{path.stem}.lock")):
        study = read_toml(path, Study) if path.exists() else Study()
        study.runs = [*(block for block in study.runs if subject(block) != subject(new)), new]
        write_atomically(path, _HEADER + tomli_w.dumps(study.model_dump(exclude_defaults=True)))
