"""`clbench run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from clbench.cli import options
from clbench.errors import ClbenchError


def run(
    studies: Annotated[list[Path] | None, Argument(help="Study files. Options win.")] = None,
    scenario: Annotated[list[str] | None, Option(help="Repeat it for a grid.")] = None,
    strategy: Annotated[list[str] | None, Option(help="Names joined by +. Repeat it.")] = None,
    seed: Annotated[int | None, Option(min=0, help="One seed; 0 by default.")] = None,
    seeds: Annotated[int | None, Option(min=1, metavar="K", help="Seeds 0 to K-1.")] = None,
    resume: Annotated[
        list[Path] | None,
        Option(metavar="FOLDER", help="Continue or extend the runs there, under today's code."),
    ] = None,
    modules: options.Imports = None,
    tasks: options.Tasks = None,
    settings: options.Settings = None,
    device: options.Device = "auto",
    engine: options.Engine = "auto",
    data_dir: options.DataDir = None,
    out: options.Out = options.DEFAULT_OUT,
    threads: options.Threads = None,
    jobs: options.Jobs = None,
    stack: Annotated[
        int | None, Option(min=1, help="Seeds or strengths in one stack: 8 on a GPU, 1 on a CPU.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    worker_wait: Annotated[
        float, Option(min=0, metavar="MINUTES", help="How long a cluster may have no worker.")
    ] = 60,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs, and train none.")] = False,
    keep_model: Annotated[bool, Option("--keep-model", help="Store the final model.")] = False,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Log to each run's folder.")] = False,
) -> None:
    """Train each strategy on each scenario. Finished runs are reused, and broken ones resume."""
    if seed is not None and seeds is not None:
        raise ClbenchError("Give --seed or --seeds, not both.")
    if resume and (studies or scenario or strategy or seed is not None or seeds):
        raise ClbenchError("--resume takes the scenario, strategy and seed from the stored run.")
    if not resume and not studies and not (scenario and strategy):
        raise ClbenchError("Give --scenario and --strategy, or a study file. See `clbench list`.")
    given = options.parse_settings(settings)
    from clbench.limits import require_runs

    require_runs(seeds or 1)

    with options.quick_imports():
        from clbench.config import plugins, study

    for module in modules or ():
        plugins.import_module(module)
    if resume:
        from clbench.results import load_all
        from clbench.runs.restore import resumed_spec

        stored = {run.folder.resolve(): run for folder in resume for run in load_all(folder)}
        specs = [resumed_spec(run, tasks, given) for run in stored.values()]
    else:
        block = study.Block(
            scenarios=scenario or [],
            strategies=strategy or [],
            seeds=seeds if seed is None else [seed],
            tasks=tasks,
            set=dict(given),
        )
        from_files = [spec for path in studies or () for spec in study.read_study(path, block)]
        specs = study.distinct(from_files) or study.expand(study.Study(), block)

    with options.quick_imports():
        from clbench.runs.execution import Execution
        from clbench.runs.launch import launch
        from clbench.tools.report import display

    if dry_run:
        display.show_states(specs, Execution.choose(out, data_dir, "cpu", keep_model=keep_model))
        return
    choices = {"out": out, "data_dir": data_dir, "device": device, "engine": engine}
    extras = {"threads": threads, "keep_model": keep_model, "tensorboard": tensorboard}
    outcomes = launch(specs, {**choices, **extras}, jobs, scheduler, stack, worker_wait=worker_wait)
    display.show_outcomes(outcomes)
    if any(outcome.error for outcome in outcomes):
        raise Exit(1)
