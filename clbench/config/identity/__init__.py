"""When two runs are the same: digests of their plugins' code, and of what their settings hold."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from clbench.config import plugins
from clbench.config.identity import origin
from clbench.config.identity.code import Watch
from clbench.config.identity.contents import content_digest, is_named
from clbench.config.identity.digest import Digest
from clbench.core import settings
from clbench.errors import ClbenchError


@dataclass
class Sources:
    """What a run depends on beyond the plain values of its settings, its seed and its data."""

    code: dict[str, str] = field(default_factory=dict)
    """A digest of each plugin's code."""
    of_settings: dict[str, str] = field(default_factory=dict)
    """A digest of the files and the code that a setting brings in, for those that do."""
    undigested: list[str] = field(default_factory=list)
    watches: list[Watch] = field(default_factory=list, compare=False)

    def add(self, label: str, prefix: str, plugin: Any) -> None:
        """`label` names the plugin's code, and `prefix` precedes its settings' names."""
        declared, in_use = settings.options(plugin), settings.in_use(plugin)
        watches = [Watch(plugin), *([Watch(plugin, in_use)] if in_use else [])]
        self.watches += watches
        # The plugin's own digest is of its code at neutral values, and so the same under any.
        self.code[label] = self._digest([watches[0].found])
        for name, value in settings.values(plugin).items():
            branches = [watches[-1].found] if name in in_use else []
            if declared[name].identity and (parts := [*_brought_in(value), *branches]):
                self.of_settings[prefix + name] = self._digest(parts)

    def _digest(self, parts: Sequence[Digest | Path]) -> str:
        digests = [part for part in parts if isinstance(part, Digest)]
        files = [part for part in parts if isinstance(part, Path)]
        files += [path for digest in digests for path in digest.files]
        self.undigested += [n for d in digests for n in d.undigested if n not in self.undigested]
        try:
            texts = [digest.text for digest in digests] + [content_digest(path) for path in files]
        except OSError as error:
            raise ClbenchError(f"Can't read {error.filename}: {error.strerror}.") from None
        return short_hash(texts)


def short_hash(value: Any, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def recorded(plugin: Any) -> dict[str, Any]:
    """Return the settings as `run.json` holds them."""
    declared = settings.options(plugin)
    return {
        name: _recorded(value)
        if declared[name].identity or isinstance(value, str | int | Path | None)
        else "<Python objects>"  # Data sets, which serialising might read through.
        for name, value in settings.values(plugin).items()
    }


def _recorded(value: Any) -> Any:
    if not isinstance(value, Iterator):  # Serialising would use it up.
        with suppress(PydanticSerializationError, ValueError):
            is_set = isinstance(value, set | frozenset)
            return to_jsonable_python(sorted(value, key=repr) if is_set else value)
    if type(value) in (list, tuple):
        return [_recorded(item) for item in value]
    return f"<{getattr(value, '__name__', type(value).__name__)} {Digest(value).text}>"


def _brought_in(value: Any) -> Iterator[Digest | Path]:
    """Yield the files and the code that a setting's value names or holds."""
    if isinstance(value, str | Path) and is_named(value):
        yield Path(value).expanduser()
    elif type(value) in (list, tuple, dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _brought_in(item)
    elif type(value) is str:
        for module, member in origin.modules_named(value):
            if origin.is_own(module, origin.location(module)):
                found = plugins.import_module(module)
                yield Digest(getattr(found, member, found))
    elif not isinstance(value, Path | bool | int | float | None):
        yield Digest(value)
