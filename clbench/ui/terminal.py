"""Printing in which users' text stays text."""

from rich.console import Console, RenderableType
from rich.measure import Measurement

_UNBOUNDED = 10_000


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def show(*things: RenderableType) -> None:
    """Print to standard output. In a file or a pipe, tables take the width that they need."""
    output = console()
    for thing in things:
        if not output.is_terminal:
            roomy = output.options.update_width(_UNBOUNDED)
            output.width = max(Measurement.get(output, roomy, thing).maximum, 1)
        output.print(thing, soft_wrap=isinstance(thing, str))
