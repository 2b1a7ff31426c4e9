"""`clbench tune`."""

import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import TINY

import clbench
from clbench.runs.job import Job
from clbench.tools.tune.space import Axis, midpoints, parse_axis
from clbench_scenarios.datasets import mnist

pytest.importorskip("optuna")


@dataclass
class Shrink(clbench.Strategy):
    """A third party's strategy, which is ruined by any `keep` far from one."""

    keep: float = clbench.option(0.0, "", grid=(-1.0, 0.0, 1.0, 30.0, 900.0))

    def consolidate(self, run, phase, trace):
        run.model.network.layers["hidden1"].bias.data += 5 * (self.keep - 1)


def best():
    return {
        block["strategies"][0]: block["set"]
        for block in tomllib.loads(Path("results/tuning/best.toml").read_text())["runs"]
    }


def test_the_grid_prunes_adds_a_midpoint_and_writes_a_study(cli):
    ended = cli(f"tune {TINY} --strategy xdg+test_tune:Shrink --strategy finetune --set steps=80")
    assert ended.code == 0
    assert ended.err.count("Shrink.keep=") == 7
    assert ended.err.count("pruned") >= 3
    assert best()["xdg+test_tune:Shrink"] == {
        "Shrink.keep": 1.0,
        "steps": 80,
        "hidden": 80,
        "n_tasks": 4,
    }
    assert {run.config["score_on"] for run in clbench.load("results/tuning")} == {"validation"}
    assert cli("run results/tuning/best.toml").code == 0
    assert [run.config["score_on"] for run in clbench.load("results/runs")] == ["test"] * 2


def test_the_midpoint_lies_toward_the_better_neighbour():
    axes = {"damping": Axis((0.001, 0.01)), "c": Axis((0.01, 0.02, 0.05))}
    scored = [({"damping": 0.01, "c": c}, s) for c, s in [(0.01, 0.8), (0.02, 0.95), (0.05, 0.9)]]
    scored.append(({"damping": 0.001, "c": 0.01}, 0.94))
    assert midpoints(axes, scored) == [{"damping": 0.01, "c": 0.035}]
    assert [point["c"] for point in midpoints(axes, scored[1:])] == [0.015, 0.035]
    assert parse_axis("0.01:100", float).values == (0.01, 0.1, 1, 10, 100)


def test_a_sampled_search_resumes_to_the_unbroken_one(cli, monkeypatch):
    line = f"tune {TINY} --strategy si --param si.c=0.01:10 --param optimizer=adam,sgd"
    line += " --trials 7 --tasks 2"
    usual, calls = Job.execute, []

    def interrupted(job, progress):
        calls.append(job)
        return usual(job, progress) if len(calls) != 4 else sys.exit(130)

    with monkeypatch.context() as patch:
        patch.setattr(Job, "execute", interrupted)
        assert cli(line).code == 130
        resumed = cli(line)
    assert len(calls) == 8
    whole = cli(f"{line} --out whole")
    assert resumed.out.split("Score the")[0] == whole.out.split("Score the")[0]


def test_tuning_never_reads_test_data(cli, mnist_dir, monkeypatch):
    usual = mnist._split
    monkeypatch.setattr(
        mnist, "_split", lambda folder, split: usual(folder, {"train": "train"}[split])
    )
    line = "tune --scenario split-mnist --strategy si --param si.c=1"
    line += " --set si.damping=0.1 --set steps=2"
    assert cli(line).code == 0
    assert "always scores on validation" in cli(f"{line} --set score_on=test").err
