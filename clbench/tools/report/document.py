"""A whole report, as text, in a notebook and in files."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import jinja2
import pandas as pd

from clbench.config.spec import StrategyLike, listed
from clbench.files import path_safe, write_atomically
from clbench.results import as_text
from clbench.tools.report import groups, quantities, summary
from clbench.tools.report.choices import COLUMN_WIDTH, Choices, Selector
from clbench.tools.stored_runs import RunsLike, gather
from clbench.ui.tables import Table, markdown_text
from clbench.ui.terminal import printable

if TYPE_CHECKING:
    from clbench.tools.report.figures import Picture

_LATEX_HEADER = "% Needs \\usepackage{booktabs} and \\usepackage{graphicx}.\n"


class Report:
    """Prints as its tables. In a notebook it shows them with its figures."""

    def __init__(self, runs: RunsLike, choices: Choices) -> None:
        results, unread = gather(runs)
        found = groups.comparisons(results, choices)
        known = [quantity for comparison in found for quantity in comparison.quantities]
        metrics = [quantities.named(name, known) for name in choices.metrics]
        self._choices = replace(choices, metrics=metrics)
        self._comparisons = {
            f"{number}-{path_safe(comparison.first.scenario)}": comparison
            for number, comparison in enumerate(found, start=1)
        }
        self._left_out = summary.left_out(results, unread)

    @cached_property
    def _tables(self) -> dict[str, dict[str, Table]]:
        return {k: summary.tables(own, self._choices) for k, own in self._comparisons.items()}

    @cached_property
    def _pictures(self) -> "dict[str, dict[str, Picture]]":
        from clbench.tools.report import drawing, figures

        drawing.assign_styles(list(self._comparisons.values()), self._choices)
        return {k: figures.draw(own, self._choices) for k, own in self._comparisons.items()}

    @property
    def tables(self) -> list[Table]:
        found = [table for own in self._tables.values() for table in own.values()]
        return found + [self._left_out] * bool(self._left_out.rows)

    @cached_property
    def frame(self) -> pd.DataFrame:
        """One row for each method and quantity, as in `report.csv`. Accuracies are fractions."""
        return pd.DataFrame(row for own in self._comparisons.values() for row in summary.tidy(own))

    def save(self, out: str | Path) -> None:
        """Write Markdown, CSV, LaTeX, HTML and the figures to a folder."""
        files: dict[str, str | bytes] = {}
        markdown, latex = [table.markdown() for table in self.tables], [_LATEX_HEADER]
        for stem, tables in self._tables.items():
            for name, table in tables.items():
                latex.append(table.latex(f"{stem}-{name}"))
                files[f"{stem}-{name}.tex"] = _LATEX_HEADER + latex[-1]
            for name, picture in self._pictures[stem].items():
                files |= {f"{stem}-{name}.{kind}": own for kind, own in picture.files.items()}
                link = quote(f"{stem}-{name}.png")
                markdown.append(f"![{markdown_text(picture.caption)}]({link})\n")
        safe = self.frame.map(lambda cell: as_text(printable(cell)) if type(cell) is str else cell)
        files["report.csv"] = safe.to_csv(index=False, lineterminator="\n")
        files["report.md"], files["report.tex"] = "\n".join(markdown), "\n".join(latex)
        files["report.html"] = self._html(whole_page=True)
        for name, content in files.items():
            write_atomically(Path(out).expanduser() / name, content)

    def _html(self, *, whole_page: bool) -> str:
        sections = [
            (
                tables.values(),
                [
                    (base64.b64encode(own.files["png"]).decode(), printable(own.caption))
                    for own in self._pictures[stem].values()
                ],
            )
            for stem, tables in self._tables.items()
        ]
        template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        page = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(template)
        return page.render(
            sections=sections,
            left_out=self._left_out,
            inches=self._choices.width,
            whole_page=whole_page,
        )

    def _repr_html_(self) -> str:
        return self._html(whole_page=False)

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self.tables)


def report(
    runs: RunsLike = "results/runs",
    *,
    out: str | Path | None = None,
    methods: Sequence[StrategyLike] | Mapping[Any, str] = (),
    baseline: StrategyLike | None = None,
    metrics: Sequence[str] = (),
    spread: str = "se",
    all_versions: bool = False,
    titles: bool = False,
    width: float = COLUMN_WIDTH,
) -> Report:
    """Summarise runs over their seeds, as `clbench report` does. With `out`, also write the files.

    `runs` are folders or results. `methods` chooses and orders the rows and, as a dictionary, names
    them: `{"xdg+si": "Ours", "si si.c=0.1": "SI"}`. `spread` is "se" or "sd", and `width` is that
    of the figures, in inches.
    """
    if isinstance(methods, Mapping):
        chosen = [replace(Selector.of(method), name=name) for method, name in methods.items()]
    else:
        chosen = [Selector.of(method) for method in listed(methods)]
    base = Selector.of(baseline) if baseline else None
    made = Report(runs, Choices(chosen, base, listed(metrics), spread, all_versions, titles, width))
    if out is not None:
        made.save(out)
    return made
