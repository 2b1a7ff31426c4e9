"""`clbench check`."""

from typing import Annotated

from typer import Argument, Exit, Option

from clbench.cli import options


def check(
    name: Annotated[str, Argument(help="A strategy or a scenario, by name or as module:Class.")],
    scenario: Annotated[
        str | None, Option(help="Check a strategy on this, instead of on generated tasks.")
    ] = None,
    settings: options.Settings = None,
    data_dir: options.DataDir = None,
) -> None:
    """Test a plugin against the harness's contract, in seconds."""
    given = options.parse_settings(settings)

    from clbench.tools.check import examine
    from clbench.ui.terminal import show

    findings = examine(name, given, scenario, data_dir)
    for found in findings:
        state = "FAILED " if found.problem else "skipped" if found.skipped else "ok     "
        show(": ".join(filter(None, [f"{state} {found.rule}", found.problem or found.skipped])))
    if any(found.problem for found in findings):
        raise Exit(1)
