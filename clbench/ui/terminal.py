"""Printing in which users' text stays text."""

import re
import sys
from typing import Any

from rich.console import Console, RenderableType
from rich.text import Text

# All but the line feed. The last two ranges reverse the direction of what follows them.
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out control characters, with which a name could command a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def in_notebook() -> bool:
    """Importing the package proves nothing: only a running kernel takes over the output."""
    return type(sys.stderr).__module__.startswith("ipykernel")


def console(*, stderr: bool = False) -> Console:
    """A notebook gets plain lines: it joins those into one block, and has no cursor to move."""
    plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
    terminal = False if in_notebook() else None
    return _Console(stderr=stderr, force_jupyter=False, force_terminal=terminal, **plain)


def width() -> int | None:
    """Return the terminal's width. A file or a pipe has room for anything."""
    output = console()
    return output.width if output.is_terminal else None


def show(*things: RenderableType) -> None:
    """Print to standard output."""
    for thing in things:
        if isinstance(thing, str):
            print(printable(thing), flush=True)
        else:
            console().print(thing)
