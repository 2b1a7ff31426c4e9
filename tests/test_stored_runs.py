"""`clbench run --resume`, `clbench runs`, and what a run says about the ones beside it."""

import importlib
import io
import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
from support import TINY

import clbench
from clbench import ClbenchError
from clbench.cli.runs import STATES
from clbench.locks import Lock

MINE = """
import clbench

class Mine(clbench.Strategy):
    def consolidate(self, run, phase, trace):
        if run.visit == {fails}:
            raise KeyError("mine")
"""
LINE = f"run {TINY} --strategy si+stored_mine:Mine"


@pytest.fixture
def edit(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def call(fails):
        Path("stored_mine.py").write_text(MINE.format(fails=fails))
        monkeypatch.delitem(sys.modules, "stored_mine", raising=False)
        importlib.invalidate_caches()

    yield call
    sys.modules.pop("stored_mine", None)


def test_a_mended_plugin_starts_afresh_and_offers_to_go_on(cli, edit):
    edit(fails=2)
    assert cli(f"{LINE} --tasks 3").code == 1
    (failed,) = clbench.load("results")
    edit(fails=None)
    (said,) = [line for line in cli(f"{LINE} --tasks 3").err.splitlines() if "afresh" in line]
    assert f"{failed.folder} differs: the code of stored_mine:Mine has changed" in said
    (fresh,) = [run for run in clbench.load("results") if run.folder != failed.folder]

    edit(fails=None)
    assert "give --import" in cli(f"run --resume {failed.folder}").err
    ended = cli(shlex.join(shlex.split(said.partition("instead: clbench ")[2])))
    assert "going on under today's code" in ended.err
    resumed = clbench.load(failed.folder)
    assert (resumed.status, resumed.visits) == ("stopped", 3)  # As far as it was asked to go.
    assert resumed.matrix.equals(fresh.matrix)
    assert resumed.record["sources"] == fresh.record["sources"]
    assert [own["sources"] for own in resumed.record["resumed"]] == [failed.record["sources"]]

    assert cli(f"run --resume {failed.folder}").code == 0
    extended = clbench.load(failed.folder)
    assert (extended.status, extended.record["resumed"]) == ("finished", resumed.record["resumed"])

    edit(fails=2)  # What other code went on with is no result of this one.
    assert cli(LINE).code == 1
    assert clbench.load(failed.folder).record == extended.record


def test_a_run_says_which_settings_differ_from_the_likest(cli):
    cli(f"run {TINY} --strategy si --tasks 1 --set si.c=0.5 --set steps=3")
    cli(f"run {TINY} --strategy si --tasks 1 --set si.c=0.5")
    assert "differs: si.c was 0.5" in cli(f"run {TINY} --strategy si --dry-run").out
    assert "differs: si.c was 0.5. To continue" in cli(f"run {TINY} --strategy si --tasks 1").err
    assert "afresh" not in cli(f"run {TINY} --strategy si --tasks 1 --seed 1").err


def test_the_same_code_resumes_a_renamed_folder_without_a_trace(cli, run):
    short = run("xdg+si", tasks=2)
    short.folder.rename("mine")
    assert "keeps its settings, and steps was 20" in cli("run --resume mine --set steps=3").err
    assert "takes the scenario" in cli("run --resume mine --seed 1").err
    assert "stopped after 2 of 4" in cli("run --resume mine --dry-run").out
    assert cli("run --resume mine --set checkpoint_every=10").code == 0
    resumed, whole = clbench.load("mine"), run("xdg+si")
    assert resumed.matrix.equals(whole.matrix)
    assert "resumed" not in resumed.record
    assert resumed.record["tuning"] == whole.record["tuning"]
    assert abs((datetime.now(UTC) - resumed.date).total_seconds()) < 600


def test_python_resumes_a_run_whose_class_has_no_name_to_import(run):
    class Local(clbench.Strategy):
        pass

    short = run(Local, tasks=1)
    with pytest.raises(ClbenchError, match="Local"):
        clbench.resume(short)
    assert clbench.resume(short.folder, tasks=3, strategy=Local, quiet=True).visits == 3


def rows(ended):
    lines = [line.split() for line in ended.out.splitlines() if line.startswith("results/runs/")]
    return {Path(w[0]): " ".join(w[1:]) for w in lines if w[1] in STATES}


def test_runs_are_listed_filtered_and_deleted_after_asking(cli, run, edit, monkeypatch):
    edit(fails=None)
    done, killed, busy, broken = (run("si", seed=seed, tasks=4 - seed) for seed in range(4))
    edited = run("stored_mine:Mine", tasks=1)
    for result in killed, busy:
        clbench.results.write(result.folder, result.record | {"status": "running"}, {})
    (broken.folder / "run.json").write_text("{")
    (done.folder / "notes.txt").write_text("Mine.")
    Path("results/runs/run.json").write_text('{"model": "another program"}')
    (lock := Lock(busy.folder / ".lock")).acquire()
    edit(fails=9)

    listed = rows(cli("runs"))
    assert listed[done.folder].split() == [
        *("finished", "4/4", *f"{done.date.astimezone():%Y-%m-%d %H:%M}".split()),
        *(f"{done.metrics['average_accuracy']:.2%}", "same"),
    ]
    states = [listed[own.folder].split()[0] for own in (killed, busy, broken, edited)]
    assert states == ["killed", "running", "damaged", "stopped"]
    assert listed[edited.folder].endswith("unknown")
    assert list(rows(cli("runs --import stored_mine --outdated"))) == [edited.folder]
    assert list(rows(cli("runs --strategy si --state killed"))) == [killed.folder]
    assert "No run matches" in cli("runs --scenario pmnist100").out
    assert "Did you mean 'killed'" in cli("runs --state kiled").err

    for answer, left in ("", 6), ("n\n", 6), ("y\n", 4):
        monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
        assert len(rows(cli("runs --strategy si --delete"))) == 3
        assert len(clbench.results.folders("results")) == left
    lock.release()
    assert [path.name for path in done.folder.iterdir()] == ["notes.txt"]
    assert not killed.folder.exists()
