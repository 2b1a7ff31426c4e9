"""A comparison's three figures."""

import math
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from clbench.results import Result
from clbench.tools.report.groups import Comparison
from clbench.tools.verify.published import comparable
from clbench.ui.plotting import COLOURS, figure

_PANELS_PER_ROW = 3
_MOST_NAMED_TASKS = 25


def draw(comparison: Comparison, stem: Path) -> dict[Path, str]:
    """Draw the best methods, as many as there are colours. Return each PNG with its caption."""
    shown = Comparison(comparison.title, comparison.methods[: len(COLOURS)])
    scores = [100 * method.matrices() for method in shown.methods]
    measure = shown.first.record["measures"][0].replace("_", " ")
    unit = f"{measure} (%)" if shown.first.in_percent else f"normalised {measure} (%)"
    title = textwrap.fill(shown.title, 80)
    if len(shown.methods) < len(comparison.methods):
        title += f"\nthe best {len(shown.methods)} of {len(comparison.methods)} methods"
    rows = math.ceil(len(scores) / _PANELS_PER_ROW)
    drawings = [
        (
            "average",
            _averages,
            3.8,
            "The mean over the tasks learned so far. Bands are standard errors.",
        ),
        (
            "matrix",
            _heat_maps,
            0.5 + 2.2 * rows,
            "Each task after each task, as the mean over seeds.",
        ),
        ("final", _final_scores, 3.8, "Each task at the end. Bands are standard errors."),
    ]
    if "frames_per_step" in shown.first.record:
        height = 1.0 + 2 * math.ceil(len(shown.first.record["tasks"]) / _PANELS_PER_ROW)
        drawings.append(("games", _games, height, "Each game's raw score. Grey marks its turns."))
    captions = {}
    for name, paint, height, caption in drawings:
        with figure(stem.with_name(f"{stem.name}-{name}"), 6.5, height) as drawing:
            drawing.suptitle(title)
            paint(drawing, shown, scores, unit)
        captions[stem.with_name(f"{stem.name}-{name}.png")] = caption
    return captions


def _band(axes: Axes, per_seed: NDArray[np.float64], colour: str, at: Any = None) -> Line2D:
    measured = ~np.isnan(per_seed).any(0)
    if at is None:
        at = 1 + np.arange(per_seed.shape[1])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    x, values = at[measured], per_seed[:, measured]
    mean = values.mean(0)
    if len(values) > 1:
        error = values.std(0, ddof=1) / math.sqrt(len(values))
        axes.fill_between(x, mean - error, mean + error, color=colour, alpha=0.2, linewidth=0)
    axes.grid(axis="y", alpha=0.25)
    return axes.plot(x, mean, color=colour, marker="." if len(x) <= 25 else "")[0]


def _legend(drawing: Figure, lines: list[Any], labels: list[str]) -> None:
    columns = max(1, min(4, 85 // (8 + max(map(len, labels)))))
    wrapped = [textwrap.fill(label, 85) for label in labels]
    drawing.legend(lines, wrapped, loc="outside lower center", ncols=columns)


def _averages(drawing: Figure, shown: Comparison, scores: list[Any], unit: str) -> None:
    axes, lines, labels, points = drawing.subplots(), [], [], []
    for method, matrices, colour in zip(shown.methods, scores, COLOURS, strict=False):
        order = method.first.record["order"]
        seen = [sorted(set(order[: visit + 1])) for visit in range(len(order))]
        means = np.stack([matrices[:, v, tasks].mean(1) for v, tasks in enumerate(seen)], 1)
        lines.append(_band(axes, means, colour))
        labels.append(method.label)
        for row in comparable(method.first):
            points += axes.plot(row.after_tasks, row.percent, "D", color=colour, fillstyle="none")
    if points:
        lines.append(Line2D([], [], marker="D", color="black", fillstyle="none", linestyle=""))
        labels.append("published")
    axes.set(xlabel="tasks learned", ylabel=f"mean {unit}")
    _legend(drawing, lines, labels)


def _final_scores(drawing: Figure, shown: Comparison, scores: list[Any], unit: str) -> None:
    axes = drawing.subplots()
    lines = [_band(axes, own[:, -1], colour) for own, colour in zip(scores, COLOURS, strict=False)]
    axes.set(xlabel="task", ylabel=f"final {unit}")
    names = {tuple(run.record["tasks"]) for method in shown.methods for run in method.runs}
    tasks = names.pop()
    if not names and len(tasks) <= _MOST_NAMED_TASKS and tasks[0] != "task_1":
        short = [textwrap.shorten(task, 24, placeholder="...") for task in tasks]
        axes.set_xticks(
            range(1, len(tasks) + 1), short, rotation=50, ha="right", rotation_mode="anchor"
        )
    _legend(drawing, lines, [method.label for method in shown.methods])


def _games(drawing: Figure, shown: Comparison, scores: list[Any], unit: str) -> None:
    """Frames are the protocol's: what a method plays in phases of its own isn't counted."""
    record = shown.first.record
    steps, millions = record["config"]["steps"], record["frames_per_step"] / 1e6
    panels = _panels(drawing, len(record["tasks"]), record["measures"][0].replace("_", " "))
    for task, (name, axes) in enumerate(zip(record["tasks"], panels, strict=True)):
        for visit in np.flatnonzero(np.equal(record["order"], task)):
            axes.axvspan(visit * steps * millions, (visit + 1) * steps * millions, color="0.93")
        lines = []
        for method, colour in zip(shown.methods, COLOURS, strict=False):
            seeds = pd.DataFrame([_progress(run, task) for run in method.runs]).sort_index(axis=1)
            lines.append(_band(axes, seeds.to_numpy(), colour, seeds.columns.to_numpy() * millions))
        axes.set(
            title=name, xlabel="frames (millions)", xlim=(0, shown.first.visits * steps * millions)
        )
    _legend(drawing, lines, [method.label for method in shown.methods])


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


def _panels(drawing: Figure, count: int, ylabel: str) -> list[Axes]:
    rows = math.ceil(count / _PANELS_PER_ROW)
    columns = math.ceil(count / rows)
    panels = [drawing.add_subplot(rows, columns, n + 1) for n in range(count)]
    for axes in panels[::columns]:
        axes.set_ylabel(ylabel)
    return panels


def _heat_maps(drawing: Figure, shown: Comparison, scores: list[Any], unit: str) -> None:
    means = [own.mean(0) for own in scores]
    low, high = np.nanmin(means), np.nanmax(means)
    panels = _panels(drawing, len(means), "after task")
    for axes, method, mean in zip(panels, shown.methods, means, strict=True):
        extent = 0.5, mean.shape[1] + 0.5, len(mean) + 0.5, 0.5
        image = axes.imshow(
            mean, vmin=low, vmax=high, extent=extent, aspect="auto", interpolation="none"
        )
        axes.set(title=textwrap.fill(method.label, 26), xlabel="task")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True))
    drawing.colorbar(image, ax=panels, label=unit)
