"""What a report's figures share: each method's colour and marker, bands, legends and panels."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from clbench.tools.report.choices import Choices
from clbench.tools.report.groups import Comparison
from clbench.tools.report.methods import SPREADS, Method
from clbench.ui.plotting import COLOURS
from clbench.ui.terminal import printable

# One more than the colours, so that 72 methods pass before a pair of them comes again.
_MARKERS = "os^vDPX<>"
_MOST_MARKERS = 20
_CHARACTERS_PER_INCH = 15
_LINE_INCHES = 0.16


def assign_styles(comparisons: Sequence[Comparison], choices: Choices) -> None:
    """Give the first methods of each comparison a colour and a marker, which they keep throughout.

    They go by name or by the order chosen, and never by rank, so new results don't change them.
    """
    styles: dict[str, int] = {}
    fresh = count()
    for comparison in comparisons:
        shown = comparison.methods[: max(len(COLOURS), len(choices.methods) + 1)]
        shown = shown if choices.methods else sorted(shown[: len(COLOURS)], key=lambda m: m.label)
        taken = [styles[method.label] for method in shown if method.label in styles]
        for method in shown:
            while method.label not in styles:
                style = next(fresh)
                alike = (_look(style).items() & _look(other).items() for other in taken)
                if len(taken) >= len(COLOURS) or not any(alike):
                    styles[method.label] = style
                    taken.append(style)
            method.style = styles[method.label]


def _look(style: int) -> dict[str, Any]:
    return {"color": COLOURS[style % len(COLOURS)], "marker": _MARKERS[style % len(_MARKERS)]}


def style_of(method: Method) -> dict[str, Any]:
    return _look(method.style or 0)


@dataclass(frozen=True)
class Canvas:
    """A figure of the chosen width. Whatever is added to it makes it as much taller."""

    figure: Figure
    comparison: Comparison
    choices: Choices

    @property
    def methods(self) -> list[Method]:
        return [method for method in self.comparison.methods if method.style is not None]

    @property
    def measure(self) -> str:
        return printable(self.comparison.first.record["measures"][0].replace("_", " "))

    @property
    def unit(self) -> str:
        return f"{self.measure if self.comparison.first.in_percent else 'normalised score'} (%)"

    @property
    def about_bands(self) -> str:
        banded = any(len(method.runs) > 1 for method in self.methods)
        return f" Bands are one {SPREADS[self.choices.spread]} over seeds." * banded

    def _grow(self, inches: float) -> None:
        self.figure.set_figheight(self.figure.get_figheight() + inches)

    def wrapped(self, text: str, share: float = 1) -> str:
        room = int(share * self.choices.width * _CHARACTERS_PER_INCH)
        return textwrap.fill(printable(text), room, max_lines=4, placeholder="...")

    def title(self, text: str) -> None:
        self.figure.suptitle(wrapped := self.wrapped(text, 0.9))
        self._grow(_LINE_INCHES * (1 + wrapped.count("\n")))

    def axes(self, extra_inches: float = 0) -> Axes:
        self._grow(min(0.65 * self.choices.width, 3.2) + extra_inches)
        return self.figure.subplots()

    def panels(self, titles: Sequence[str], inches: float, **labels: str) -> list[Axes]:
        """Return titled panels, as many to a row as fit at about this width."""
        rows = math.ceil(len(titles) / max(1, int(self.choices.width / inches)))
        columns = math.ceil(len(titles) / rows)
        wrapped = [self.wrapped(title, 0.75 / columns) for title in titles]
        lines = 1 + max(title.count("\n") for title in wrapped)
        side = min(0.65 * self.choices.width / columns, 1.6)
        self._grow(0.25 + rows * (side + _LINE_INCHES * (lines + 1.2)))
        panels = [self.figure.add_subplot(rows, columns, n + 1) for n in range(len(titles))]
        for axes, title in zip(panels, wrapped, strict=True):
            axes.set_title(title)
        for axes in panels[::columns]:
            axes.set_ylabel(labels["ylabel"])
        for axes in panels[-columns:]:
            axes.set_xlabel(labels["xlabel"])
        return panels

    def band(
        self, axes: Axes, method: Method, per_seed: NDArray[np.float64], at: Any = None
    ) -> Line2D:
        """Draw the mean over the first axis, with its spread. By default, x counts from 1."""
        measured = ~np.isnan(per_seed).any(0)
        if at is None:
            at = 1 + np.arange(per_seed.shape[1])
            axes.xaxis.set_major_locator(
                MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
            )
        x, values, style = at[measured], per_seed[:, measured], style_of(method)
        mean = values.mean(0)
        if len(values) > 1:
            spread = values.std(0, ddof=1)
            spread /= math.sqrt(len(values)) if self.choices.spread == "se" else 1
            axes.fill_between(
                x, mean - spread, mean + spread, color=style["color"], alpha=0.2, lw=0
            )
        axes.grid(axis="y", alpha=0.25)
        every = math.ceil(len(x) / _MOST_MARKERS) or 1
        marked = (len(x) - 1) % every, every
        return axes.plot(x, mean, linewidth=1.1, markersize=3.2, markevery=marked, **style)[0]

    def legend(self, lines: Sequence[Any], further_labels: Sequence[str] = ()) -> None:
        """Name each method's line, and then any further ones."""
        labels = [self.wrapped(method.label, 0.85) for method in self.methods]
        labels += further_labels
        longest = max(len(line) for label in labels for line in label.split("\n"))
        columns = max(1, int(self.choices.width * _CHARACTERS_PER_INCH) // (longest + 5))
        rows = math.ceil(sum(1 + label.count("\n") for label in labels) / columns)
        self._grow(_LINE_INCHES * rows + 0.1)
        self.figure.legend(
            lines,
            labels,
            loc="outside lower center",
            ncols=math.ceil(len(labels) / math.ceil(len(labels) / columns)),
            columnspacing=1,
            handlelength=1.6,
            handletextpad=0.5,
            labelspacing=0.3,
        )
