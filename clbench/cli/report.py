"""`clbench report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def report(
    folders: Annotated[list[Path], Argument(help="Folders with runs in or below them.")],
    out: Annotated[
        Path | None, Option(help="Write Markdown, CSV, LaTeX, HTML and figures to this folder.")
    ] = None,
    baseline: Annotated[
        str | None, Option(help="Pair differences with this strategy, instead of the best.")
    ] = None,
) -> None:
    """Summarise runs over their seeds. Different protocols get different tables."""
    from clbench.results import load_all
    from clbench.tools.report import groups, summary
    from clbench.ui.terminal import show

    results = [result for folder in folders for result in load_all(folder)]
    comparisons = groups.comparisons(results)
    tables = summary.tables(comparisons, results, baseline)
    for table in tables:
        show(*table.for_terminal())
    if out:
        from clbench.tools.report.files import write_report

        write_report(out.expanduser(), comparisons, tables, baseline)
        show(f"\nThe report is in {out}")
