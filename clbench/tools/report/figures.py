"""A comparison's figures. Each is a function that paints a canvas and returns the caption."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter
from numpy.typing import NDArray

from clbench.results import Result
from clbench.tools.report.choices import Choices
from clbench.tools.report.drawing import Canvas, style_of
from clbench.tools.report.groups import Comparison
from clbench.tools.report.methods import Estimate, Method
from clbench.tools.report.summary import total_bytes
from clbench.tools.verify.published import comparable
from clbench.ui.plotting import rendered, styled_figure
from clbench.ui.terminal import printable

_NAMED_TASKS_PER_INCH = 6.2
_LEAST_RANGE_OF_COLOURS = 10  # In points, so that the loss of one doesn't look like a collapse.
_MARGIN, _WIDE_RANGE = 2.5, 8  # As ratios, on a logarithmic axis.
_PUBLISHED: dict[str, Any] = {"marker": "*", "ms": 8, "fillstyle": "none", "ls": "", "zorder": 3}


@dataclass(frozen=True)
class Picture:
    caption: str
    files: dict[str, bytes]
    """The content in each format."""


def draw(comparison: Comparison, choices: Choices) -> dict[str, Picture]:
    """Return each figure that applies, by the end of its files' names."""
    found = {}
    for name, paint in FIGURES.items():
        with styled_figure(choices.width, 0, font_size=8) as figure:
            canvas = Canvas(figure, comparison, choices)
            if not (caption := paint(canvas)):
                continue
            if (shown := len(canvas.methods)) < len(comparison.methods):
                caption += f" These are the first {shown} of {len(comparison.methods)} methods."
            if choices.titles:
                canvas.title(comparison.title)
            found[name] = Picture(f"{comparison.title}. {caption}", rendered(figure))
    return found


def _learned(method: Method) -> NDArray[np.bool_]:
    """Return, by seed, visit and task, whether that task has been trained on by then."""
    orders = np.array([run.record["order"] for run in method.runs])
    visited = orders[:, :, None] == np.arange(len(method.first.record["tasks"]))
    return np.logical_or.accumulate(visited, axis=1)


def _averages(canvas: Canvas) -> str:
    axes, lines, points = canvas.axes(), [], []
    for method in canvas.methods:
        lines.append(
            canvas.band(axes, method, 100 * method.matrices().mean(2, where=_learned(method)))
        )
        colour = style_of(method)["color"]
        for row in comparable(method.first):
            points += axes.plot(row.after_tasks, row.percent, color=colour, **_PUBLISHED)
    axes.set(xlabel="tasks learned", ylabel=f"mean {canvas.unit}")
    key = [Line2D([], [], color="black", **_PUBLISHED)] if points else []
    canvas.legend(lines + key, ["published"] * len(key))
    return f"The mean over the tasks learned so far.{canvas.about_bands}"


def _learned_scores(method: Method) -> NDArray[np.float64]:
    """Return the mean matrix in percent. A full row stands for any sparse ones before it."""
    learned, scores = _learned(method), 100 * method.matrices()
    full = np.flatnonzero(~np.isnan(scores).any((0, 2), where=learned))
    return np.repeat(np.where(learned, scores, np.nan).mean(0)[full], np.diff(full, prepend=-1), 0)


def _heat_maps(canvas: Canvas) -> str:
    means = [_learned_scores(method) for method in canvas.methods]
    high = np.nanmax(means)
    low = min(np.nanmin(means), high - _LEAST_RANGE_OF_COLOURS)
    labels = [method.label for method in canvas.methods]
    panels = canvas.panels(labels, 1.5, xlabel="task", ylabel="after task")
    for axes, mean in zip(panels, means, strict=True):
        extent = 0.5, mean.shape[1] + 0.5, len(mean) + 0.5, 0.5
        image = axes.imshow(
            mean, vmin=low, vmax=high, extent=extent, aspect="auto", interpolation="none"
        )
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    canvas.figure.colorbar(image, ax=panels, label=canvas.unit, aspect=30, pad=0.03)
    return "Each task after each task, as the mean over seeds. A blank is yet to be learned."


def _final_scores(canvas: Canvas) -> str:
    names = {tuple(run.record["tasks"]) for method in canvas.methods for run in method.runs}
    tasks = names.pop()
    room = len(tasks) <= _NAMED_TASKS_PER_INCH * canvas.choices.width
    named = room and not names and tasks[0] != "task_1"
    axes = canvas.axes(0.5 * named)
    lines = [canvas.band(axes, m, 100 * m.matrices()[:, -1]) for m in canvas.methods]
    axes.set(xlabel="task", ylabel=f"final {canvas.unit}")
    if named:
        short = [printable(task if len(task) <= 18 else f"{task[:15]}...") for task in tasks]
        slant: Any = {"rotation": 60, "ha": "right", "va": "center", "rotation_mode": "anchor"}
        axes.set_xticks(range(1, len(tasks) + 1), short, fontsize=7, **slant)
    canvas.legend(lines)
    return f"Each task at the end.{canvas.about_bands}"


def _sizes(canvas: Canvas) -> str | None:
    """A method is left out if what it holds is opaque, or was measured only at another length."""
    sizes = [Estimate.of(map(total_bytes, method.uncut)) for method in canvas.methods]
    if not any(sizes):
        return None
    axes, headline, marks = canvas.axes(), canvas.comparison.quantities[0], []
    for method, size in zip(canvas.methods, sizes, strict=True):
        style: dict[str, Any] = style_of(method) | {"ls": "", "markersize": 4.5}
        marks.append(Line2D([], [], **style))
        if size and (score := method.estimate(headline.name)):
            spread = 100 * (score.spread(canvas.choices.spread) or 0)
            axes.errorbar(size.mean, 100 * score.mean, spread, elinewidth=1, **style)
    known = [size.mean for size in sizes if size]
    axes.set(xscale="log", xlabel="all that is kept", ylabel=canvas.unit)
    axes.set_xlim(min(known) / _MARGIN, max(known) * _MARGIN)
    wide = max(known) > _WIDE_RANGE * min(known)
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if wide else (1, 2, 5), numticks=8))
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    canvas.legend(marks)
    unknown = [method.label for method, size in zip(canvas.methods, sizes, strict=True) if not size]
    return (
        "The final score against the bytes of the network and of whatever the method stores: "
        f"masks, examples, importances and bases.{canvas.about_bands.replace('Bands', 'Bars')}"
        + f" The size is unknown for {', '.join(unknown)}."
        * bool(unknown)
    )


def _games(canvas: Canvas) -> str | None:
    """Frames are the protocol's: what a method plays in phases of its own isn't counted."""
    first = canvas.comparison.first
    if not (frames := first.record.get("frames_per_step")):
        return None
    per_visit = first.config["steps"] * frames
    panels = canvas.panels(first.record["tasks"], 1.6, xlabel="frames", ylabel=canvas.measure)
    for task, axes in enumerate(panels):
        for visit in np.flatnonzero(np.equal(first.record["order"], task)):
            axes.axvspan(visit * per_visit, (visit + 1) * per_visit, color="0.93")
        lines = []
        for method in canvas.methods:
            seeds = pd.DataFrame([_progress(run, task) for run in method.runs]).sort_index(axis=1)
            at = seeds.columns.to_numpy() * frames
            lines.append(canvas.band(axes, method, seeds.to_numpy(), at))
        axes.set_xlim(0, first.visits * per_visit)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(nbins=3)
    canvas.legend(lines)
    return f"Each game's raw score. Grey marks its turns.{canvas.about_bands}"


def _progress(run: Result, task: int) -> dict[int, float]:
    """Return a task's score by step, from learning curves where there are any, and the matrix."""
    steps, points = run.config["steps"], {0: run.record["untrained"][task]}
    for curve in run.record["curves"]:
        if run.record["order"][visit := curve["after_task"] - 1] == task:
            points |= {
                visit * steps + s: y for s, y in zip(curve["steps"], curve["scores"], strict=True)
            }
    rows = run.matrix.iloc[:, task].dropna()
    return points | dict(zip(rows.index * steps, rows, strict=True))


FIGURES: dict[str, Callable[[Canvas], str | None]] = {
    "average": _averages,
    "matrix": _heat_maps,
    "final": _final_scores,
    "size": _sizes,
    "games": _games,
}
"""A function that returns None doesn't apply to the comparison."""
