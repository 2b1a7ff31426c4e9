"""The `clbench` command. Each command imports what it needs when it runs, so help is instant."""

import os
import signal
import sys
import traceback
from types import FrameType
from typing import Annotated

import typer

from clbench.cli.analyze import analyze
from clbench.cli.check import check
from clbench.cli.list import list_plugins
from clbench.cli.report import report
from clbench.cli.run import run
from clbench.cli.runs import runs
from clbench.cli.tune import tune
from clbench.cli.verify import verify
from clbench.errors import ClbenchError

# By default an idle OpenMP thread spins for milliseconds, with which two processes starve each
# other. A small step would pay for this count, so it gets one thread.
_IDLE_SPINS = "500"

app = typer.Typer(
    help="Cross continual-learning scenarios with strategies, and write accuracy matrices.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run)
app.command("list")(list_plugins)
for command in (runs, report, tune, verify, check, analyze):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"clbench {version('clbench')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if "torch" not in sys.modules:  # OpenMP reads this as PyTorch loads.
        os.environ.setdefault("GOMP_SPINCOUNT", _IDLE_SPINS)
    signal.signal(signal.SIGTERM, _stop)
    signal.signal(signal.SIGINT, _stop)
    try:
        app(prog_name="clbench")
    except ClbenchError as error:
        if error.__cause__:  # Only an error in a plugin's own code is chained.
            traceback.print_exception(error.__cause__)
        from clbench.ui.terminal import printable

        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2)
    except SystemExit as stop:
        if stop.code in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            print("Stopped. The same command continues from the last task.", file=sys.stderr)
        raise


def _stop(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)
