"""Write a report in every format."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from clbench.files import path_safe, write_atomically
from clbench.tools.report import figures, summary
from clbench.tools.report.groups import Comparison
from clbench.ui.tables import Table

_LATEX_HEADER = "% Needs \\usepackage{booktabs} and \\usepackage{graphicx}.\n"


def write_report(
    out: Path, comparisons: Sequence[Comparison], tables: Sequence[Table], baseline: str | None
) -> None:
    captions: dict[Path, str] = {}
    for number, comparison in enumerate(comparisons, start=1):
        captions |= figures.draw(
            comparison, out / f"{number}-{path_safe(comparison.first.scenario)}"
        )
    parts = [table.markdown() for table in tables]
    parts += [f"![{caption}]({path.name})\n" for path, caption in captions.items()]
    write_atomically(out / "report.md", "\n".join(parts))
    write_atomically(out / "report.csv", summary.tidy(comparisons, baseline))
    write_atomically(out / "report.tex", "\n".join([_LATEX_HEADER, *(t.latex() for t in tables)]))
    images = [(base64.b64encode(p.read_bytes()).decode(), text) for p, text in captions.items()]
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(template)
    write_atomically(out / "report.html", page.render(tables=tables, images=images))
