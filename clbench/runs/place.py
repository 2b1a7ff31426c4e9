"""A run's identity, the folder that it gives, and how the runs beside it differ."""

import copy
import shlex
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from clbench import results
from clbench.config import plugins
from clbench.config.card import components
from clbench.config.identity import Sources, short_hash
from clbench.config.identity.commits import commit_of
from clbench.config.identity.origin import modules_named
from clbench.config.spec import Spec, prefix_of
from clbench.config.stored import changed_code, changed_settings, objects_in, texts_in
from clbench.core.numerics import NUMERICS
from clbench.errors import ClbenchError
from clbench.files import path_safe
from clbench.results import Result
from clbench.results.schema import Resumption
from clbench.runs import checkpoint

_NAMED_DIFFERENCES = 4
_EARLIER = "earlier"


def folder_stem(spec: Spec) -> str:
    """Return a run's folder name without its hash, which takes the data to work out."""
    strategies = "+".join(sorted(map(prefix_of, spec.strategies)))
    return f"{path_safe(prefix_of(spec.scenario_name))}_{path_safe(strategies)}_seed{spec.seed}"


class Place:
    """`data` is the data's fingerprint."""

    def __init__(self, spec: Spec, sources: Sources, data: str, out: Path) -> None:
        self.spec, self.sources, self.data = spec, sources, data
        self.resumed: list[Resumption] = []
        self.changes: list[str] = []
        """How today's code differs from that of the stored run which this one continues."""
        identity = [spec.scenario_name, spec.seed, spec.identifying(), data, NUMERICS]
        identity += [sources.code, sources.of_settings, spec.token if sources.undigested else None]
        for attempt in count():
            self.hash = short_hash([identity, attempt], 12)
            self.folder = out / f"{folder_stem(spec)}_{self.hash}"
            # A run that other code went on with is no longer the result of the code that began it.
            if not ((there := _peek(self.folder)) and "resumed" in there.record):
                break

    def taking_over(self, stored: Result) -> "Place":
        """Return a stored run's place, whatever its identity."""
        if stored.record["data"] != self.data:
            raise ClbenchError(f"{stored.folder} was trained on other data than is found now.")
        place = copy.copy(self)
        place.folder, place.hash = stored.folder, stored.record["hash"]
        place.resumed, place.changes = stored.record.get("resumed", []), self._differences(stored)
        return place

    def going_on_from(self, stored: Result, visit: int) -> "Place":
        """Return it with a note of what made the run up to here."""
        made_by = stored.record["sources"] | stored.record.get("setting_sources", {})
        made_by.pop(_EARLIER, None)
        entry = Resumption(after_task=visit, numerics=stored.numerics, sources=made_by)
        place = copy.copy(self)
        place.resumed = [*self.resumed, entry]
        return place

    def described(self) -> dict[str, Any]:
        """Return the keys of `run.json` that say what made the run."""
        sources = dict(self.sources.code)
        if earlier := [own for own in self.resumed if own["numerics"] != NUMERICS]:
            # So that no report pools it with the runs of either numerics.
            sources[_EARLIER] = short_hash([[own["numerics"], own["sources"]] for own in earlier])
        kinds: dict[str, type] = {name: type(own) for name, own in self.spec.strategies.items()}
        commits = {name: commit_of("strategy", kind) for name, kind in kinds.items()}
        commits["scenario"] = commit_of("scenario", self.spec.scenario.__class__)
        optional = {
            "setting_sources": self.sources.of_settings,
            "undigested": self.sources.undigested,
            "commits": {name: commit for name, commit in commits.items() if commit},
            "resumed": self.resumed,
        }
        found = {"hash": self.hash, "data": self.data, "numerics": NUMERICS, "sources": sources}
        return found | {key: value for key, value in optional.items() if value}

    def _differences(self, stored: Result) -> list[str]:
        settings = changed_settings(stored, self.spec.config("identity"))
        return settings + changed_code(stored, self.spec, self.sources)

    def news(self, begun: Result | None) -> Iterator[str]:
        """Yield what a user should know as training starts."""
        if self.changes:
            yield f"going on under today's code, though {'; '.join(self.changes)}."
        elif self.sources.undigested:
            yield (
                f"{', '.join(self.sources.undigested)} can't be digested, so this run is never "
                "reused. If it stops, continue it with --resume or clbench.resume."
            )
        if not begun and (likest := self.likest()):
            other, reasons = likest
            can_go_on = checkpoint.exists_in(other.folder) and other.record["data"] == self.data
            offer = f" To continue that one instead: {_resume_command(other)}" if can_go_on else ""
            yield f"starting afresh, as {other.folder} differs: {reasons}.{offer}"

    def likest(self) -> tuple[Result, str] | None:
        """Return the run beside this one that a user may have expected, and how it differs."""
        config = self.spec.config("identity")
        folders = self.folder.parent.glob(f"{folder_stem(self.spec)}_*")
        others = [run for own in sorted(folders) if own != self.folder and (run := _peek(own))]
        if not others:
            return None
        other = min(others, key=lambda run: (len(changed_settings(run, config)), -run.visits))
        found = self._differences(other)
        if other.record["data"] != self.data:
            found.append("its data was other")
        if "resumed" in other.record:
            found.append("other code began it")
        more = ["and more"] if len(found) > _NAMED_DIFFERENCES else []
        return other, "; ".join(found[:_NAMED_DIFFERENCES] + more) or "its folder was renamed"


def _resume_command(stored: Result) -> str:
    named: list[tuple[plugins.Kind, str]] = [("strategy", n) for n in components(stored.strategy)]
    modules = {
        name.partition(":")[0]
        for kind, name in [("scenario", stored.scenario), *named]
        if ":" in name and not plugins.is_family(kind, name.partition(":")[0])
    }
    modules |= {found[0] for text in texts_in(stored.config) for found in modules_named(text)}
    objects = objects_in(stored.config)
    if objects or "__main__" in modules:
        return f"clbench.resume({str(stored.folder)!r}{', settings=...' if objects else ''})"
    imports = [word for module in sorted(modules) for word in ("--import", module)]
    return shlex.join(["clbench", "run", "--resume", str(stored.folder), *imports])


def _peek(folder: Path) -> Result | None:
    """Return what a folder holds, if that can be read. A sweep looks at each many times."""
    with suppress(OSError, ClbenchError):
        stat = (folder / "run.json").stat()
        return _read(folder, (stat.st_ino, stat.st_mtime_ns, stat.st_size))
    return None


@lru_cache(4096)
def _read(folder: Path, version: object) -> Result:
    return results.read(folder)
