"""`clbench tune`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from clbench.cli import options
from clbench.errors import ClbenchError, require_extra, unknown

_SAMPLED_TRIALS = 20


def tune(
    scenario: Annotated[list[str], Option(help="Repeat it to tune on several.")],
    strategy: Annotated[list[str], Option(help="Repeat it to tune several alike.")],
    param: Annotated[
        list[str] | None,
        Option(metavar="NAME=A,B|LOW:HIGH", help="Values or a range, beyond the declared grids."),
    ] = None,
    search: Annotated[
        str | None, Option(metavar="grid|sampled", help="The grid and its midpoint, or TPE.")
    ] = None,
    trials: Annotated[
        int | None, Option(min=1, help=f"Sample this many; {_SAMPLED_TRIALS} by default.")
    ] = None,
    seeds: Annotated[int, Option(min=1, help="Average each trial over this many seeds.")] = 1,
    prune: Annotated[bool, Option(help="Stop trials that can no longer win.")] = True,
    tasks: options.Tasks = None,
    settings: options.Settings = None,
    device: options.Device = "auto",
    engine: options.Engine = "auto",
    data_dir: options.DataDir = None,
    out: Annotated[Path, Option(help="For the trials, and best.toml.")] = Path("results/tuning"),
    threads: options.Threads = None,
) -> None:
    """Search strengths on validation data, and write the winners as a study. It resumes."""
    if search not in (None, "grid", "sampled"):
        raise unknown("search", str(search), ("grid", "sampled"))
    if search == "grid" and trials:
        raise ClbenchError("--trials is for --search sampled; a grid has as many as it has points.")
    sampled = trials or (_SAMPLED_TRIALS if search == "sampled" else None)
    fixed, ranges = options.parse_settings(settings), options.parse_settings(param)
    require_extra("tune", "optuna")

    from clbench.config.spec import Resolver
    from clbench.runs.execution import Execution
    from clbench.tools.tune import plan
    from clbench.ui.terminal import show

    execution = Execution.choose(out, data_dir, device, engine, threads)
    pairs = [Resolver(one, other) for one in scenario for other in strategy]
    for own in plan.searches(pairs, fixed, ranges, seeds, tasks, execution):
        tried = own.run(sampled if own.axes else None, prune=prune)
        show(*plan.table(own, tried).for_terminal())
        plan.add_to_study(execution.out / "best.toml", own, plan.winner(own, tried))
    show(f"\nScore the winners on test data: clbench run {out / 'best.toml'} --seeds 5")
