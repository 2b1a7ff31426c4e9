"""The digest of a plugin's code, less what its own runs did to the values that it refers to.

A plugin may fill a cache or a counter of its module as it runs. That mustn't part the next seed
from this one, so a digest that a run leaves behind stands for the one that it found.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from clbench.config.identity.digest import Digest
from clbench.core import settings


@dataclass(eq=False)
class Watch:
    """A plugin's code as a run found it. Settings that aren't `in_use` are at neutral values."""

    plugin: Any
    in_use: tuple[str, ...] = ()
    found: Digest = field(init=False)

    def __post_init__(self) -> None:
        for watch in _running:  # The runs of a stack start while others are under way.
            if type(watch.plugin) is type(self.plugin):
                watch.note_changes()
        digest = self._as_it_is()
        self.found = _stands_for.get(digest.text, digest)

    def _as_it_is(self) -> Digest:
        neutrals = tuple(
            (name, repr(value))
            for name, value in settings.neutrals(self.plugin).items()
            if name not in self.in_use and not isinstance(value, list | dict)
        )
        return Digest(type(self.plugin), type(self.plugin), neutrals)

    def note_changes(self) -> None:
        if (now := self._as_it_is().text) != self.found.text:
            _stands_for.setdefault(now, self.found)


_stands_for: dict[str, Digest] = {}
_running: list[Watch] = []


@contextmanager
def running(watches: Sequence[Watch]) -> Iterator[None]:
    """Within this, changes to what the plugins' code refers to are their own doing."""
    _running.extend(watches)
    try:
        yield
    finally:
        for watch in watches:
            _running.remove(watch)
            watch.note_changes()
