"""`clbench tune`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from clbench.cli import options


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
    trials: Annotated[int | None, Option(min=1, help="Sample this many; 20 by default.")] = None,
    seeds: Annotated[int, Option(min=1, help="Average each trial over this many seeds.")] = 1,
    prune: Annotated[
        bool, Option(help="Stop trials that look lost. One of them may be the best.")
    ] = False,
    tasks: options.Tasks = None,
    settings: options.Settings = None,
    device: options.Device = "auto",
    engine: options.Engine = "auto",
    data_dir: options.DataDir = None,
    out: Annotated[Path, Option(help="For the trials, and best.toml.")] = Path("results/tuning"),
    threads: options.Threads = None,
    jobs: options.Jobs = None,
) -> None:
    """Search strengths on validation data, and write the winners as a study. It resumes."""
    fixed, params = options.parse_settings(settings), options.parse_settings(param)
    from clbench.limits import require_runs

    require_runs(seeds * (trials or 1))

    with options.quick_imports():
        from clbench.tools.tune import tuning
        from clbench.ui.terminal import show

    found = tuning.tune(
        scenario,
        strategy,
        params=params,
        search=search,
        trials=trials,
        seeds=seeds,
        prune=prune,
        tasks=tasks,
        settings=fixed,
        device=device,
        engine=engine,
        data_dir=data_dir,
        out=out,
        threads=threads,
        jobs=jobs,
    )
    for winner in found.winners:
        show(*winner.table().for_terminal())
    show(f"\nScore the winners on test data: clbench run {shlex.quote(str(found.path))} --seeds 5")
