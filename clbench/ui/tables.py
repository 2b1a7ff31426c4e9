"""One table of text, for the terminal, Markdown and LaTeX. In each, users' text stays text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import rich.box
import rich.table

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "\n": " ",
}
_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[dict[str, str]]
    """The headings are the rows' keys. A row may lack some."""
    left: Sequence[str] = ()
    """The headings of columns that hold words; the others hold numbers, and align right."""
    notes: Sequence[str] = ()

    @property
    def headings(self) -> list[str]:
        """Keep each row's order, and leave out columns that are empty throughout."""
        order: list[str] = []
        for row in self.rows:
            place = 0
            for heading in row:
                if heading not in order:
                    order.insert(place, heading)
                place = order.index(heading) + 1
        return [heading for heading in order if any(row.get(heading) for row in self.rows)]

    @property
    def cells(self) -> list[list[str]]:
        headings = self.headings
        return [[row.get(heading, "") for heading in headings] for row in self.rows]

    def for_terminal(self) -> list[str | rich.table.Table]:
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for heading in self.headings:
            grid.add_column(
                heading, justify="left" if heading in self.left else "right", overflow="fold"
            )
        for row in self.cells:
            grid.add_row(*row)
        return [f"\n{self.title}", grid, *self.notes]

    def markdown(self) -> str:
        rule = ["---" if heading in self.left else "--:" for heading in self.headings]
        head, *body = (
            [markdown_text(cell) for cell in row] for row in [self.headings, *self.cells]
        )
        grid = "\n".join(f"| {' | '.join(row)} |" for row in [head, rule, *body])
        notes = "\n".join(f"- {markdown_text(note)}" for note in self.notes)
        return "\n\n".join(filter(None, [f"## {markdown_text(self.title)}", grid, notes])) + "\n"

    def latex(self) -> str:
        columns = "".join("l" if heading in self.left else "r" for heading in self.headings)
        head, *body = (
            " & ".join(map(_latex_text, r)) + r" \\" for r in [self.headings, *self.cells]
        )
        caption = " ".join(map(_latex_text, [f"{self.title}.", *self.notes]))
        lines = [r"\begin{table}[htbp]", r"\centering", rf"\caption{{{caption}}}\smallskip"]
        lines += [_SHRINK_TO_FIT, rf"\begin{{tabular}}{{{columns}}}"]
        lines += [r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([*lines, r"\end{tabular}}", r"\end{table}", ""])


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", text).replace("\n", " ")


def _latex_text(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def metric_heading(metric: str) -> str:
    short = {"average_accuracy": "average", "learning_accuracy": "learning"}.get(metric, metric)
    return short.removeprefix("average_").removesuffix("_transfer").replace("_", " ")


def pairs(settings: Mapping[str, object]) -> str:
    """Write settings as `--set` takes them."""
    return " ".join(f"{key}={value}" for key, value in settings.items())
