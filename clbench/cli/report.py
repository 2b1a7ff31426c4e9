"""`clbench report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from clbench.cli.options import quick_imports


def report(
    folders: Annotated[list[Path], Argument(help="Folders with runs in or below them.")],
    out: Annotated[
        Path | None, Option(help="Write Markdown, CSV, LaTeX, HTML and figures to this folder.")
    ] = None,
    method: Annotated[
        list[str] | None,
        Option(help='Show these in this order, such as xdg+si or "si si.c=0.1 as SI".'),
    ] = None,
    baseline: Annotated[
        str | None, Option(help="Pair differences with this method, instead of the best.")
    ] = None,
    metric: Annotated[list[str] | None, Option(help="Show these columns in this order.")] = None,
    spread: Annotated[
        str, Option(metavar="se|sd", help="The standard error, or the standard deviation.")
    ] = "se",
    all_versions: Annotated[
        bool, Option("--all-versions", help="Show each version of a method, not just the newest.")
    ] = False,
    titles: Annotated[bool, Option(help="Put titles on the figures.")] = False,
    width: Annotated[float, Option(help="Of the figures, in inches: a paper's column.")] = 3.25,
) -> None:
    """Summarise runs over their seeds. Methods that met the same problem share a table."""
    with quick_imports():
        from clbench.tools.report import document
        from clbench.ui.terminal import show

    # The files come first, as a closed pipe ends the printing.
    made = document.report(
        folders,
        out=out,
        methods=method or (),
        baseline=baseline,
        metrics=metric or (),
        spread=spread,
        all_versions=all_versions,
        titles=titles,
        width=width,
    )
    for table in made.tables:
        show(*table.for_terminal())
    if out:
        show(f"\nThe report is in {out}")
