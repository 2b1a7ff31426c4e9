"""Saving costs a small share of a run's time, however long its stream, and a stop loses little."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import clbench
from clbench.runs import checkpoint
from clbench.runs.history import History
from clbench.runs.snapshot import Snapshot


@pytest.mark.parametrize("runs", [1, 8])
@pytest.mark.parametrize(("task", "save"), [(0.01, 0.5), (0.3, 0.1), (60, 0.1)])
def test_saving_takes_a_fiftieth_of_the_time(monkeypatch, runs, task, save):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(checkpoint, "time", clock)
    monkeypatch.setattr(checkpoint.Pace, "_runs_at_once", runs - 1)
    saved_at = []
    with checkpoint.Pace() as pace:
        for _ in range(5000):
            clock.now += task
            if pace.due():
                with pace.saving():
                    clock.now += save
                saved_at.append(clock.now)
    assert save * (len(saved_at) - 1) < 0.2 + 0.02 * clock.now / runs
    gaps = [later - earlier for earlier, later in itertools.pairwise([*saved_at, clock.now])]
    assert max(gaps) < 50 * save * runs + task + save + 1e-6


def test_a_checkpoint_holds_only_the_cells_that_were_measured(tmp_path):
    history, order = History(), range(5000)
    for visit in order:
        history.note(visit, visit, {"accuracy": visit / 5000})
    checkpoint.write(tmp_path / "saved", Snapshot(None, {}), history)
    assert (tmp_path / "saved").stat().st_size < 30 * len(order)
    matrix = checkpoint.read(tmp_path / "saved")[1].matrices(order)["accuracy"]
    assert (matrix.diagonal() == np.arange(5000) / 5000).all()


class Stops(clbench.Strategy):
    """Once, that is. What a run does to its own plugin's values leaves its identity alone."""

    at = 5

    def consolidate(self, run, phase, trace):
        if run.visit == Stops.at:
            Stops.at = None
            raise KeyboardInterrupt


def test_a_stop_between_saves_keeps_every_row_and_resumes_exactly(run, monkeypatch):
    turns = itertools.cycle([False, False, True])
    monkeypatch.setattr(checkpoint.Pace, "due", lambda self: next(turns))
    settings = {"n_tasks": 7, "steps": 4, "full_row_every": 2, "curve_every": 2}
    with pytest.raises(KeyboardInterrupt):
        run(["si", Stops], settings=settings, out="broken")
    (left,) = clbench.load("broken")
    assert (left.status, left.visits, len(left.record["curves"])) == ("interrupted", 5, 5)
    assert len(checkpoint.read(left.folder / checkpoint.NAME, left.record["hash"])[1].curves) == 3
    resumed, whole = (run(["si", Stops], settings=settings, out=out) for out in ("broken", "whole"))
    assert resumed.folder == left.folder
    assert resumed.matrix.equals(whole.matrix)
    assert resumed.record["curves"] == whole.record["curves"]
