"""`clbench list`."""

from typing import Annotated

from typer import Argument


def list_plugins(
    names: Annotated[
        list[str] | None, Argument(help="Show only these, with help and tuned values.")
    ] = None,
) -> None:
    """Show the scenarios and strategies, with their settings and defaults."""
    from clbench.cli import catalogue

    if names:
        for name in names:
            catalogue.show_plugin(name)
    else:
        catalogue.show_all()
