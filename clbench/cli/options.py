"""Options that several commands share."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from clbench.errors import ClbenchError

DEFAULT_OUT = Path("results/runs")

Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="A setting, such as steps=500 or si.c=0.1."),
]
Tasks = Annotated[int | None, Option(min=1, help="Stop after this many tasks of the stream.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to compute.")]
Engine = Annotated[
    str, Option(metavar="auto|reference", help="'reference' turns every optimisation off.")
]
DataDir = Annotated[
    Path | None, Option(help="The data folder; else CLBENCH_DATA, else the user's cache folder.")
]
Threads = Annotated[int | None, Option(min=1, help="CPU threads per run; by default, by its size.")]
Jobs = Annotated[
    int | None, Option(min=1, help="Runs at a time; by default one per CPU core, or one on a GPU.")
]
Imports = Annotated[
    list[str] | None,
    Option("--import", metavar="MODULE", help="The module of a stored run's module:Class plugin."),
]
Out = Annotated[Path, Option(help="Each run gets a folder below this one.")]


def parse_settings(pairs: list[str] | None) -> dict[str, str]:
    found = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise ClbenchError(f"--set takes NAME=VALUE, such as steps=500, and got {pair!r}.")
        found[name.strip()] = value.strip()
    return found


@contextmanager
def quick_imports() -> Iterator[None]:
    """Keep the garbage collector off what libraries define: a quarter of their time to load."""
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()
