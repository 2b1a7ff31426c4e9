"""`clbench list`."""

from typing import Annotated

from typer import Argument


def list_plugins(
    names: Annotated[
        list[str] | None, Argument(help="Show the settings and tuned values of these.")
    ] = None,
) -> None:
    """List the scenarios and strategies, or the settings of some."""
    from clbench.cli import catalogue

    if names:
        for name in names:
            catalogue.show_plugin(name)
    else:
        catalogue.show_all()
