"""`clbench runs`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, confirm

from clbench.cli import options
from clbench.errors import ClbenchError, unknown

STATES = ("finished", "stopped", "running", "killed", "interrupted", "failed", "damaged")


def runs(
    folder: Annotated[Path, Argument(help="Runs in and below this one.")] = options.DEFAULT_OUT,
    scenario: Annotated[list[str] | None, Option(help="Only this one. Repeat it.")] = None,
    strategy: Annotated[list[str] | None, Option(help="Only this combination. Repeat it.")] = None,
    state: Annotated[list[str] | None, Option(help=f"Only so: {', '.join(STATES)}.")] = None,
    outdated: Annotated[
        bool, Option("--outdated", help="Only those that today's code wouldn't reuse.")
    ] = False,
    modules: options.Imports = None,
    delete: Annotated[bool, Option("--delete", help="Show them, ask, and delete them.")] = False,
) -> None:
    """List stored runs with their state, and whether today's code gives the same identity."""
    if strangers := [name for name in state or () if name not in STATES]:
        raise unknown("state", strangers[0], STATES)
    if not folder.expanduser().is_dir():
        raise ClbenchError(f"There is no folder {folder}.")

    with options.quick_imports():
        from clbench.config import plugins
        from clbench.tools import inventory
        from clbench.ui.terminal import show

    for module in modules or ():
        plugins.import_module(module)
    entries = inventory.select(folder, scenario or (), strategy or (), state or ())
    entries = [entry for entry in entries if entry.changes or not outdated]
    if not entries:
        show("No run matches.")
        return
    show(*inventory.table(folder, entries).for_terminal())
    if delete:
        if not confirm(f"Delete these {len(entries)} runs for good?"):
            return
        kept = [entry.folder for entry in entries if not inventory.delete(entry.folder)]
        show(*(f"{own} is running, and stays." for own in kept))
        show(f"Deleted {len(entries) - len(kept)} of {len(entries)}.")
