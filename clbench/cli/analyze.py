"""`clbench analyze`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clbench.cli import options


def analyze(
    runs: Annotated[
        list[Path], Argument(help="Run folders. Give one with gating and one without to compare.")
    ],
    out: Annotated[Path, Option(help="For the figures and CSV files.")] = Path("results/analysis"),
    weights: Annotated[int, Option(min=3, help="How many output weights to perturb.")] = 1000,
    modules: options.Imports = None,
    device: options.Device = "auto",
    data_dir: options.DataDir = None,
) -> None:
    """Relate importance to accuracy and to movement. A run without a kept model is retrained."""
    from clbench.config import plugins
    from clbench.results import load_all
    from clbench.runs.execution import Execution
    from clbench.tools.analyze.measure import analyse_all
    from clbench.tools.analyze.output import write_analysis
    from clbench.ui.tables import Table
    from clbench.ui.terminal import show

    for module in modules or ():
        plugins.import_module(module)
    execution = Execution.choose(out / "runs", data_dir, device, keep_model=True)
    analyses = analyse_all([run for folder in runs for run in load_all(folder)], execution, weights)
    write_analysis(out.expanduser(), analyses)
    rows = [
        {"run": analysis.label} | {name: f"{r:.3f}" for name, r in analysis.correlations().items()}
        for analysis in analyses
    ]
    title = "Importance against the change in accuracy when a weight is perturbed"
    show(*Table(title, rows, ["run"], [f"The figures are in {out}"]).for_terminal())
