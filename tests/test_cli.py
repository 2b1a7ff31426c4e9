"""The command line, as a user meets it."""

import csv
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import TINY, start

import clbench
from clbench.config import plugins


def test_a_grid_writes_the_standard_files(cli):
    ended = cli(f"run {TINY} --strategy finetune --strategy xdg+si --seeds 2 --set si.c=0.3")
    assert ended.code == 0
    assert "engine, train phase: compaction, fused update" in ended.err
    assert "task 4/4" in ended.err
    results = clbench.load("results/runs")
    assert [(r.strategy, r.seed) for r in results] == [
        (s, n) for s in ("finetune", "xdg+si") for n in (0, 1)
    ]
    result = results[-1]
    assert f"{result.metrics['average_accuracy']:.2%}" in ended.out
    header, *rows = csv.reader((result.folder / "matrix.csv").read_text().splitlines())
    assert header == ["after_task", "task_1", "task_2", "task_3", "task_4"]
    assert [row[0] for row in rows] == ["1", "2", "3", "4"]
    assert [row.count("") for row in rows] == [2, 1, 0, 0]
    assert result.metrics["average_accuracy"] == pytest.approx(sum(map(float, rows[3][1:])) / 4)
    record = json.loads((result.folder / "run.json").read_text())
    assert (record["format"], record["status"], record["config"]["si.c"]) == (1, "finished", 0.3)
    assert record["timing"].keys() == {"train_seconds", "eval_seconds", "steps"}
    assert record["parameters"] == 65 * 80 + 81 * 80 + 81 * 10
    assert record["strategy_bytes"] == 4 * record["parameters"] + 2 * 4 * 80
    assert "already done" in cli(f"run {TINY} --strategy finetune").err


def test_a_terminal_gets_a_bar_with_the_time_left(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    reader, terminal = pty.openpty()
    process = start(f"run {TINY} --strategy si --set steps=1000", stdout=terminal)
    os.close(terminal)
    shown = b""
    while b"Results are in" not in shown:
        shown += os.read(reader, 4096)
    assert process.wait() == 0
    assert "━" in shown.decode()
    assert " left" in shown.decode()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--strategy xgd+si", "Did you mean 'xdg'?"),
        ("--strategy si --scenario pmnist10", "Did you mean 'pmnist100'?"),
        ("--strategy si+", "Unknown strategy ''"),
        ("--strategy si+si", "twice"),
        ("--strategy si --set step=5", "Did you mean 'steps'?"),
        ("--strategy si --set ewc.c=5", "Unknown setting 'ewc.c'"),
        ("--strategy si --set si.c=-1", "si.c=-1: Input should be greater than or equal to 0"),
        ("--strategy si --set si.c=nan", "finite"),
        ("--strategy si --set steps=many", "valid integer"),
        ("--strategy si --set steps", "NAME=VALUE"),
        ("--strategy si --set optimizer=adamw", "'masse-adam'"),
        ("--strategy xdg --set xdg.gated=0.999", "leaves none"),
        ("--strategy independent+progressive", "can't be combined"),
        ("--strategy finetune --strategy independent+xdg", "xdg can't run on pdigits20"),
        ("--strategy si --set hidden=2000000", "4,000,152,000,010 parameters, needs about"),
        ("--strategy si --set batch_size=1000000000000", "less than or equal to 1000000000"),
        ("--strategy nowhere:Mine", "no module 'nowhere'"),
        ("--strategy mine.py:Mine", "write my:Class"),
        ("--strategy pathlib:Path", "isn't a strategy"),
        ("--strategy si --seed 1 --seeds 2", "not both"),
        ("--strategy si --engine fast", "auto, reference"),
        ("--strategy si --out /dev/null/runs", "Can't write"),
        ("--strategy si --device cuda", "no CUDA device"),
    ],
)
def test_bad_input_gets_one_line_before_any_training(cli, monkeypatch, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    ended = cli(f"run {TINY} {arguments}")
    assert ended.code != 0
    assert message in ended.err
    assert ended.err.count("\n") == 1
    assert not Path("results").exists()


def test_the_published_value_is_shown_only_under_its_protocol(cli, mnist_dir, monkeypatch):
    # Only the budget is cut, behind the settings' back.
    monkeypatch.setattr(
        clbench.Scenario, "phase", lambda _, task: clbench.Phase(task, 1, 8, clbench.SGD(0.1))
    )
    line = "run --scenario pmnist100 --strategy xdg+si --tasks 1"
    assert "98.2%" in cli(f"{line} --set si.c=0.1").out
    for change in ("steps=10", "xdg.gated=0.9", "score_on=validation"):
        assert "published" not in cli(f"{line} --set {change}").out


def test_the_version_is_the_one_that_runs_record(cli, run):
    run("finetune")
    (record,) = Path("results").rglob("run.json")
    recorded = json.loads(record.read_text())["executions"][0]["versions"]["clbench"]
    assert cli("--version").out == f"clbench {recorded}\n"


def test_help_and_loading_results_need_no_torch(run):
    run("finetune")
    code = (
        "import sys, clbench, clbench.cli; clbench.load('results'); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.fixture
def third_party(tmp_path, monkeypatch):
    """Install a package with one broken plugin, one whose name is taken, and one that raises."""
    info = tmp_path / "site" / "their_package-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: their-package\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[clbench.strategies]\nbroken = their_broken:X\n"
        "si = theirs:Faulty\nfaulty = theirs:Faulty\n"
        "[clbench.scenarios]\nbroken = their_broken:X\n"
    )
    (info.parent / "their_broken.py").write_text("import absent_library")
    (info.parent / "theirs.py").write_text(
        "import clbench\nclass Faulty(clbench.Strategy):\n    def terms(self, run, phase):\n"
        "        return [] if run.visit < 2 else 1 / 0\n"
    )
    monkeypatch.syspath_prepend(info.parent)
    plugins.registered.cache_clear()
    yield
    plugins.registered.cache_clear()


def test_a_broken_plugin_affects_only_itself(cli, third_party):
    listing = cli("list")
    assert listing.code == 0
    assert "'broken' from their-package failed to load: ModuleNotFoundError" in listing.out
    assert "si from their-package is ignored" in listing.out
    assert "absent_library" in cli(f"run {TINY} --strategy broken").err
    ended = cli(f"run {TINY} --strategy faulty --strategy si")
    assert 'theirs.py", line 4, in terms' in ended.err
    assert [result.status for result in clbench.load("results")] == ["failed", "finished"]
    assert "Nothing was compared" in cli("verify --from results").out


def test_a_strength_that_the_user_sets_is_recorded_as_theirs(cli):
    usual, own = (cli(f"run {TINY} --strategy mas {given}") for given in ("", "--set mas.c=0.5"))
    assert "aren't tuned" in usual.out
    assert "aren't tuned" not in own.out
    tunings = {run.config["mas.c"]: run.record["tuning"] for run in clbench.load("results/runs")}
    assert tunings == {1: None, 0.5: "set by the user"}
