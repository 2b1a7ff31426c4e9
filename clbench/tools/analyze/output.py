"""The analysis as figures and CSV files."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from clbench.files import write_atomically
from clbench.results import as_text
from clbench.tools.analyze.measure import NUDGE, Analysis, binned
from clbench.ui.plotting import COLOURS, figure


def write_analysis(out: Path, analyses: list[Analysis]) -> None:
    bins = binned(analyses)
    frames = {
        "perturbation": pd.concat(a.perturbed.assign(run=a.label) for a in analyses),
        "distance": pd.concat(a.moves.reset_index().assign(run=a.label) for a in analyses),
        "layers": bins,
    }
    for name, frame in frames.items():
        text = frame.assign(run=frame["run"].map(as_text)).to_csv(index=False, lineterminator="\n")
        write_atomically(out / f"{name}.csv", text)
    with figure(out / "importance", 6.5, 2.7 * len(analyses)) as drawing:
        _scatter(drawing, analyses)
    with figure(out / "layers", 6.5, 0.5 + 1.8 * bins["layer"].nunique()) as drawing:
        _layers(drawing, bins)


def _scatter(drawing: Figure, analyses: list[Analysis]) -> None:
    grid = drawing.subplots(len(analyses), 2, squeeze=False)
    for (left, right), analysis in zip(grid, analyses, strict=True):
        weights, moves = analysis.perturbed, analysis.moves
        left.scatter(
            weights["importance"], 100 * weights["change"], 5, COLOURS[0], alpha=0.5, linewidths=0
        )
        left.set(
            xlabel="importance of an output weight",
            ylabel=f"accuracy change at ±{NUDGE:g} (points)",
        )
        left.set_title(f"{analysis.label}: R = {analysis.correlations()['R']:.2f}")
        dots = right.scatter(
            moves["distance"],
            100 * moves["accuracy"],
            14,
            moves.index,
            cmap="coolwarm_r",
            edgecolors="0.4",
            linewidths=0.3,
        )
        right.set(
            title=analysis.label, xlabel="distance moved", ylabel="accuracy on the new task (%)"
        )
        drawing.colorbar(dots, ax=right, label="task", ticks=MaxNLocator(5, integer=True))


def _layers(drawing: Figure, bins: pd.DataFrame) -> None:
    colours = dict(zip(bins["run"].unique(), COLOURS * len(bins), strict=False))
    grid, lines = drawing.subplots(bins["layer"].nunique(), 2, squeeze=False, sharex=True), {}
    for (left, right), (layer, own) in zip(grid, bins.groupby("layer", sort=False), strict=True):
        for run, rows in own.groupby("run", sort=False):
            place = np.log10(rows["importance"])
            (lines[run],) = left.plot(
                place, 100 * rows["weights"] / rows["weights"].sum(), color=colours[run]
            )
            right.plot(place, rows["distance"], color=colours[run])
        left.set(title=str(layer), ylabel="weights (%)")
        right.set(title=str(layer), ylabel="moved in the last task")
    for axes in grid[-1]:
        axes.set_xlabel("log10 importance")
    drawing.legend(lines.values(), map(str, lines), loc="outside lower center", ncols=3)
