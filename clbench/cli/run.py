"""`clbench run`."""

from typing import Annotated

from typer import Exit, Option

from clbench.cli import options
from clbench.errors import ClbenchError


def run(
    scenario: Annotated[list[str], Option(help="A scenario. Repeat it for a grid.")],
    strategy: Annotated[list[str], Option(help="Strategies joined by +. Repeat it for a grid.")],
    seed: Annotated[int | None, Option(min=0, help="One seed; 0 by default.")] = None,
    seeds: Annotated[int | None, Option(min=1, metavar="K", help="Seeds 0 to K-1.")] = None,
    tasks: options.Tasks = None,
    settings: options.Settings = None,
    device: options.Device = "auto",
    engine: options.Engine = "auto",
    data_dir: options.DataDir = None,
    out: options.Out = options.DEFAULT_OUT,
) -> None:
    """Train each strategy on each scenario. Finished runs are reused, and broken ones resume."""
    if seed is not None and seeds is not None:
        raise ClbenchError("Give --seed or --seeds, not both.")
    given = options.parse_settings(settings)

    from clbench import display, grid
    from clbench.execution import Execution
    from clbench.spec import cross

    specs = cross(scenario, strategy, range(seeds) if seeds else [seed or 0], given, tasks)
    execution = Execution.choose(out, data_dir, device, engine)
    grid.preflight(specs, execution)
    outcomes = [grid.attempt(spec, execution, display.ConsoleProgress()) for spec in specs]
    display.show_outcomes(outcomes)
    if any(outcome.error for outcome in outcomes):
        raise Exit(1)
