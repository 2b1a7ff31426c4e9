"""How a checkpoint names a class, and finds it again without importing or calling anything."""

import sys
from typing import Any


def name_of(thing: Any) -> str:
    return f"{type(thing).__module__}:{type(thing).__qualname__}"


def is_a(thing: Any, name: str) -> bool:
    """The module doesn't count, as classes move between releases and users rename files."""
    return type(thing).__qualname__ == name.partition(":")[2]


def find(name: str) -> type | None:
    """Look in the named module if it is imported, and then in the rest of its package."""
    module, _, qualname = name.partition(":")
    package = module.partition(".")[0]
    for place in [module, *(m for m in list(sys.modules) if m.partition(".")[0] == package)]:
        found: Any = sys.modules.get(place)
        for part in qualname.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type) and found.__qualname__ == qualname:
            return found
    return None
