"""The digest of a plugin's code, less what its own runs did to the values that it refers to.

A plugin may fill a cache or a counter of its module as it runs. That mustn't part the next seed
from this one, so a digest that a run leaves behind stands for the one that it found.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from clbench.config.identity.digest import Digest
from clbench.core import settings


@dataclass(eq=False)
class _Watch:
    plugin: Any
    in_use: tuple[str, ...]
    found: Digest

    def note_changes(self) -> None:
        if (now := _as_it_is(self.plugin, self.in_use).text) != self.found.text:
            _stands_for.setdefault(now, self.found)


_stands_for: dict[str, Digest] = {}
_watches: list[_Watch] = []


def code_digest(plugin: Any, in_use: tuple[str, ...] = ()) -> Digest:
    """Settings that aren't `in_use` are taken at their neutral values."""
    for watch in _watches:  # The runs of a stack start while others are under way.
        if type(watch.plugin) is type(plugin):
            watch.note_changes()
    digest = _as_it_is(plugin, in_use)
    return _stands_for.get(digest.text, digest)


def _as_it_is(plugin: Any, in_use: tuple[str, ...]) -> Digest:
    neutrals = tuple(
        (name, repr(value))
        for name, value in settings.neutrals(plugin).items()
        if name not in in_use and not isinstance(value, list | dict)
    )
    return Digest(type(plugin), type(plugin), neutrals)


@contextmanager
def running(plugins: Iterable[Any]) -> Iterator[None]:
    """Within this, changes to what the plugins' code refers to are their own doing."""
    watches = [
        _Watch(plugin, in_use, code_digest(plugin, in_use))
        for plugin in plugins
        for in_use in {(), settings.in_use(plugin)}
    ]
    _watches.extend(watches)
    try:
        yield
    finally:
        for watch in watches:
            _watches.remove(watch)
            watch.note_changes()
