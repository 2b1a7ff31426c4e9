"""Runs survive being stopped, are reused when done, and never when something has changed."""

import collections
import copy
import errno
import importlib
import os
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TINY, learner_of, small_case, start, train
from torch import nn

import clbench
from clbench import ClbenchError, Strategy
from clbench.config import plugins
from clbench.runs import checkpoint

OWN = [name for name in plugins.names("strategy") if ":" not in name]
LONG = f"run {TINY} --strategy xdg+si --set n_tasks=12 --set steps=150"


@pytest.fixture(autouse=True)
def saved_after_each_task(monkeypatch):
    monkeypatch.setattr(checkpoint.Pace, "due", lambda self: True)


def matrix_text(out):
    (path,) = Path(out).glob("*/matrix.csv")
    return path.read_text()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_same_command_continues_after_a_signal(cli, stop):
    process = start(f"{LONG} --out broken")
    next(line for line in process.stdout if "task 2/12" in line)
    process.send_signal(stop)
    assert "Traceback" not in process.communicate()[0]
    assert process.returncode != 0
    (left,) = clbench.load("broken")
    assert left.status == ("running" if stop == signal.SIGKILL else "interrupted")
    assert "resuming after task" in cli(f"{LONG} --out broken").err
    cli(f"{LONG} --out whole")
    assert matrix_text("broken") == matrix_text("whole")
    assert not list(Path("broken").glob("*/checkpoint*"))


def fill_disk(monkeypatch, after):
    calls = iter(range(after))

    def fsync(descriptor):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("writes", range(13))
def test_a_full_disk_at_any_write_loses_nothing(run, monkeypatch, writes):
    with monkeypatch.context() as patch:
        fill_disk(patch, writes)
        with pytest.raises(ClbenchError, match="No space left"):
            run("xdg+si", out="broken")
    assert not list(Path("broken").rglob("*.partial"))
    assert run("xdg+si", out="broken").matrix.equals(run("xdg+si", out="whole").matrix)


@pytest.mark.parametrize("name", OWN)
def test_every_strategy_resumes_to_the_unbroken_matrix(run, monkeypatch, name):
    scenario, settings = small_case(name)
    settings |= {"reset_optimizer": False, "steps": 8}
    with monkeypatch.context() as patch:
        fill_disk(patch, 10 if name == "infer-task" else 8)  # It writes a second matrix.
        with pytest.raises(ClbenchError):
            run(name, scenario, settings, out="broken")
    assert clbench.load("broken")[0].visits == 2
    resumed, whole = (run(name, scenario, settings, out=out) for out in ("broken", "whole"))
    assert resumed.matrix.equals(whole.matrix)
    assert resumed.record["timing"]["steps"] == whole.record["timing"]["steps"]


def test_two_processes_share_one_run(cli):
    outputs = [p.communicate()[0] for p in [start(f"{LONG} --out both") for _ in range(2)]]
    assert sum(output.count("task 12/12") for output in outputs) == 1
    assert all("Results are in" in output for output in outputs)
    cli(f"{LONG} --out whole")
    assert matrix_text("both") == matrix_text("whole")


@pytest.mark.parametrize("every", [1, 3])
def test_a_short_run_is_the_start_of_a_long_one_and_extends_to_it(run, every):
    settings = {"full_row_every": every}
    short = run("xdg+context+si", settings=settings, tasks=2)
    assert (short.status, short.matrix.shape) == ("stopped", (2, 2))
    assert short.matrix.loc[2].notna().all()
    extended, whole = (
        run("xdg+context+si", settings=settings, out=out) for out in ("results/runs", "whole")
    )
    assert extended.folder == short.folder
    assert extended.matrix.equals(whole.matrix)
    assert extended.record["timing"]["steps"] == 80
    assert whole.matrix.loc[2].isna().tolist() == [every == 3, False, False, True]
    assert run("xdg+context+si", settings=settings, tasks=3).metrics == whole.first(3).metrics
    assert clbench.load(extended.folder).visits == 4


def test_a_finished_run_is_reused_until_something_that_matters_changes(run):
    first = run("si")
    assert run("si", engine="reference", threads=2).record == first.record
    changes = [{"settings": {"si.c": 0.5}}, {"settings": {"steps": 21}}, {"seed": 1}]
    assert len({first.folder, *(run("si", **change).folder for change in changes)}) == 4


def test_retraining_keeps_the_stored_result_until_it_is_matched(run, monkeypatch):
    first = run("si")
    with monkeypatch.context() as patch:
        fill_disk(patch, 2)
        with pytest.raises(ClbenchError):
            run("si", keep_model=True)
    assert clbench.load(first.folder).record == first.record


METHOD = """
import clbench
from {name}_helper import DECAY

class Mine(clbench.Strategy):
    def consolidate(self, run, phase, trace):
        run.model.network.layers["output"].bias.data *= DECAY * {factor}
"""


def test_editing_a_plugin_or_its_helper_makes_a_new_run(run, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def folder(factor, decay, *, reload=True):
        Path("edited.py").write_text(METHOD.format(name="edited", factor=factor))
        Path("edited_helper.py").write_text(f"DECAY = {decay}")
        for name in ("edited", "edited_helper") if reload else ():
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return run("edited:Mine").folder

    first = folder(1, 1)
    assert folder(2, 1, reload=False) == first  # The code that runs is still the old one.
    assert len({first, folder(2, 1), folder(1, 2), folder(1, 1)}) == 3


def test_a_class_without_a_file_is_told_apart_by_its_code(run):
    def folder(factor, decay):
        cell = {"__name__": "notebook", "DECAY": decay}
        exec(METHOD.format(name="", factor=factor).replace("from _helper import DECAY", ""), cell)
        return run(cell["Mine"]).folder

    assert len({folder(1, 1), folder(2, 1), folder(1, 2), folder(1, 1)}) == 3


@dataclass
class Note:
    value: torch.Tensor


@dataclass
class Hoarder(Strategy):
    decay: float = 1.0
    in_a_field: dict = field(default_factory=dict)

    def setup(self, run):
        self.head, self.lists = nn.Linear(2, 2), collections.defaultdict(list)
        self.stepper, self.first = torch.optim.Adam(self.head.parameters()), run.tasks[0]

    def consolidate(self, run, phase, trace):
        self.decay /= 2
        self.in_a_field[run.visit] = torch.rand(2)
        self.lists[run.visit].append(np.float32(1.5))
        self.things = (np.arange(3), {1, 2}, collections.deque([None], 4), Note(torch.ones(1)))
        self.teacher = copy.deepcopy(run.model).eval().requires_grad_(False)
        self.head(torch.ones(2)).sum().backward()
        self.stepper.step()


def test_state_is_saved_without_any_save_code():
    learner, fresh = learner_of(Hoarder), learner_of(Hoarder)
    train(learner, 2)
    fresh.restore(learner.save())
    (ours,), (theirs,) = learner.strategies.values(), fresh.strategies.values()
    assert next(iter(learner.spec.strategies.values())).in_a_field == {}
    for name in ("decay", "in_a_field", "lists", "things"):
        assert repr(getattr(theirs, name)) == repr(getattr(ours, name))
    for name in ("teacher", "head"):
        torch.testing.assert_close(*(getattr(own, name).state_dict() for own in (ours, theirs)))
    assert theirs.stepper.state[theirs.head.weight]["step"] == 2
    assert theirs.first is fresh.run.tasks[0]
    assert not theirs.teacher.training
    assert not any(parameter.requires_grad for parameter in theirs.teacher.parameters())


class KeepsAFunction(Strategy):
    def consolidate(self, run, phase, trace):
        self.later = {"loss": lambda: 0}


def test_state_that_cannot_be_saved_fails_before_training(run):
    with pytest.raises(ClbenchError, match=r"KeepsAFunction\.later\.loss: it is a function"):
        run(KeepsAFunction)
    assert not Path("results").exists()


def test_a_kept_model_scores_as_its_run_did(run):
    result = run("xdg+context+si", keep_model=True)
    model, task = clbench.load_model(result.folder), learner_of("finetune").run.tasks[1]
    score = task.score(lambda x: model(x, 1), None)
    assert score["accuracy"] == result.matrix.loc[4, "task_2"]


def test_a_stored_run_never_chooses_a_module_to_import(run):
    result = run("si", keep_model=True)
    Path("planted.py").write_text("open('imported', 'w')")
    record = result.folder / "run.json"
    record.write_text(record.read_text().replace('"strategy": "si"', '"strategy": "planted:X"'))
    with pytest.raises(ClbenchError, match="isn't installed"):
        clbench.load_model(result.folder)
    assert not Path("imported").exists()


def test_a_stopped_tensorboard_log_goes_on(run):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run("si", tensorboard=True, tasks=2)
    result = run("si", tensorboard=True)
    log = events.EventAccumulator(str(result.folder / "tensorboard")).Reload()
    assert [event.step for event in log.Scalars("loss/train")] == [20, 40, 60, 80]
    assert log.Scalars("score/average")[-1].value == pytest.approx(
        result.metrics["average_accuracy"]
    )


@pytest.mark.parametrize("name", ["xdg+si", "progress-compress"])
@pytest.mark.parametrize("writes", [3, 7, 11])
def test_a_checkpoint_within_a_task_skips_its_steps(run, monkeypatch, name, writes):
    settings = {"checkpoint_every": 8, "curve_every": 5, "n_tasks": 3, "reset_optimizer": False}
    steps, usual = [], clbench.Classification.draw
    monkeypatch.setattr(clbench.Classification, "draw", lambda *a: steps.append(a[1]) or usual(*a))
    whole = run(name, settings=settings | {"checkpoint_every": 0}, out="whole")
    unbroken = steps.count(64)
    with monkeypatch.context() as patch:
        fill_disk(patch, writes)
        with pytest.raises(ClbenchError):
            run(name, settings=settings, out="broken")
    resumed = run(name, settings=settings, out="broken")
    assert steps.count(64) - 2 * unbroken <= 8 + 4  # One interval, and a second rehearsal.
    assert resumed.matrix.equals(whole.matrix)
    assert resumed.record["curves"] == whole.record["curves"]
    assert not list(resumed.folder.glob("checkpoint*"))
