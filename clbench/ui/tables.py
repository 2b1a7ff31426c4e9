"""One table of text, for the terminal, Markdown, HTML and LaTeX. Users' text stays text in each."""

import html
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import rich.box
import rich.table
from rich.cells import cell_len

from clbench.ui import terminal

_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi pi rho sigma tau phi chi "
    "psi omega Gamma Delta Theta Lambda Pi Sigma Phi Psi Omega"
)


def _greek(name: str) -> str:
    case = "small" if name.islower() else "capital"
    return unicodedata.lookup(f"greek {case} letter {name.replace('mbda', 'mda')}")


_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {_greek(name): f"$\\{name}$" for name in _GREEK.split()}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
    }
)
_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
_CHARACTERS_IN_A_COLUMN = 60


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[dict[str, str]]
    """The headings are the rows' keys. A row may lack some."""
    left: Sequence[str] = ()
    """The headings of columns that hold words; the others hold numbers, and align right."""
    notes: Sequence[str] = ()
    """What any reader needs. In LaTeX they are the caption."""
    remarks: Sequence[str] = ()
    """What only the author needs. In LaTeX they are comments."""
    bold: Collection[tuple[int, str]] = frozenset()
    """Cells, by the position of their row and by their heading."""

    @cached_property
    def headings(self) -> list[str]:
        """Keep each row's order, and leave out columns that are empty throughout."""
        order: list[str] = []
        for keys in dict.fromkeys(map(tuple, self.rows)):
            place = 0
            for heading in keys:
                if heading not in order:
                    order.insert(place, heading)
                place = order.index(heading) + 1
        return [heading for heading in order if any(row.get(heading) for row in self.rows)]

    def _grid(self, escape: Callable[[str], str], bold: str = "{}") -> list[list[str]]:
        """Return the headings, and then each row's cells."""
        body = [
            [
                (bold if (number, heading) in self.bold else "{}").format(escape(_line(cell)))
                for heading in self.headings
                for cell in [row.get(heading, "")]
            ]
            for number, row in enumerate(self.rows)
        ]
        return [[escape(_line(heading)) for heading in self.headings], *body]

    def _aligned(self) -> list[str]:
        grid = self._grid(str)
        widths = [max(map(cell_len, column)) for column in zip(*grid, strict=True)]

        def pad(cell: str, heading: str, width: int) -> str:
            gap = " " * (width - cell_len(cell))
            return cell + gap if heading in self.left else gap + cell

        head, *body = ("  ".join(map(pad, row, self.headings, widths)).rstrip() for row in grid)
        return [head, "-" * (sum(widths) + 2 * len(widths) - 2), *body]

    def _width(self) -> int:
        return len(self._aligned()[1])

    def _parts(self, room: int) -> list["Table"]:
        """Deal the columns out to narrower tables, which each repeat the leading words."""
        names = list(takewhile(lambda heading: heading in self.left, self.headings))

        def part(headings: list[str]) -> Table:
            rows = [{key: row.get(key, "") for key in names + headings} for row in self.rows]
            return Table("", rows, self.left)

        dealt: list[list[str]] = [[]]
        for heading in self.headings[len(names) :]:
            if dealt[-1] and part([*dealt[-1], heading])._width() > room:
                dealt.append([])
            dealt[-1].append(heading)
        return list(map(part, dealt))

    def _around(self, blocks: Iterable[str]) -> str:
        words = "\n".join(map(_line, [*self.notes, *self.remarks]))
        return "\n\n".join(filter(None, [_line(self.title), *blocks, words]))

    def text(self) -> str:
        return self._around(["\n".join(self._aligned())])

    def for_terminal(self) -> list[str | rich.table.Table]:
        """In a narrow terminal, later columns go below. Only long text needs folding."""
        room = terminal.width()
        if room is None or self._width() <= room:
            return [f"\n{self.text()}"]
        parts = self._parts(room)
        if all(part._width() <= room for part in parts):
            blocks = ("\n".join(part._aligned()) for part in parts)
            return [f"\n{self._around(blocks)}"]
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        head, *body = self._grid(str)
        for heading, text in zip(self.headings, head, strict=True):
            grid.add_column(
                text, justify="left" if heading in self.left else "right", overflow="fold"
            )
        for row in body:
            grid.add_row(*row)
        return [f"\n{self.title}", grid, *self.notes, *self.remarks]

    def markdown(self) -> str:
        rule = ["---" if heading in self.left else "--:" for heading in self.headings]
        head, *body = self._grid(markdown_text, "**{}**")
        grid = "\n".join(f"| {' | '.join(row)} |" for row in [head, rule, *body])
        notes = "\n".join(f"- {markdown_text(note)}" for note in (*self.notes, *self.remarks))
        return "\n\n".join(filter(None, [f"## {markdown_text(self.title)}", grid, notes])) + "\n"

    def html(self) -> str:
        """The classes stop a notebook from reading dollar signs as mathematics."""
        styles = [
            "text-align:left" if heading in self.left else "text-align:right;white-space:nowrap"
            for heading in self.headings
        ]

        def line(tag: str, row: list[str]) -> str:
            cells = (f'<{tag} style="{s}">{c}</{tag}>' for s, c in zip(styles, row, strict=True))
            return f"<tr>{''.join(cells)}</tr>"

        head, *body = self._grid(html.escape, "<b>{}</b>")
        lines = ['<section class="tex2jax_ignore mathjax_ignore">']
        lines += [f"<h3>{html.escape(_line(self.title))}</h3>", '<div style="overflow-x:auto">']
        lines += [f"<table><thead>{line('th', head)}</thead><tbody>"]
        lines += [*(line("td", row) for row in body), "</tbody></table></div>"]
        lines += [f"<p>{html.escape(_line(note))}</p>" for note in (*self.notes, *self.remarks)]
        return "\n".join([*lines, "</section>"])

    def latex(self, label: str) -> str:
        """A table that would be too small in one column of a page takes both."""
        columns = "".join("l" if heading in self.left else "r" for heading in self.headings)
        head, *body = (" & ".join(r) + r" \\" for r in self._grid(_latex_text, r"\textbf{{{}}}"))
        caption = _latex_text(_line(" ".join([f"{self.title}.", *self.notes])))
        kind = "table*" if self._width() > _CHARACTERS_IN_A_COLUMN else "table"
        lines = [f"% {_line(remark)}" for remark in self.remarks]
        lines += [rf"\begin{{{kind}}}[tbp]", r"\centering"]
        lines += [rf"\caption{{{caption}}}\label{{tab:{label}}}\smallskip"]
        lines += [_SHRINK_TO_FIT, rf"\begin{{tabular}}{{{columns}}}"]
        lines += [r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([*lines, r"\end{tabular}}", rf"\end{{{kind}}}", ""])


def _line(text: str) -> str:
    return terminal.printable(text).replace("\n", " ")


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", _line(text))


def _latex_text(text: str) -> str:
    return re.sub(r"^-(?=\d)", "$-$", text.translate(_LATEX))


def pairs(settings: Mapping[str, object]) -> str:
    """Write settings as `--set` takes them."""
    return " ".join(f"{key}={value}" for key, value in settings.items())
