"""`clbench tune`."""

import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from support import TINY
from torch.utils.data import TensorDataset

import clbench
from clbench.runs.job import Job
from clbench.tools.tune.space import Axis, midpoints, parse_axis
from clbench_scenarios.datasets import mnist
from clbench_strategies.si import SI


@dataclass
class Shrink(clbench.Strategy):
    """A third party's strategy, which is ruined by any `keep` far from one."""

    keep: float = clbench.option(0.0, "", grid=(-1.0, 0.0, 1.0, 30.0, 900.0))

    def consolidate(self, run, phase, trace):
        run.model.network.layers["hidden1"].bias.data += 5 * (self.keep - 1)


@dataclass
class Recovers(clbench.Strategy):
    """With `late`, it hides nine classes from each score but the last. Without, always three."""

    late: int = clbench.option(0, "", grid=(1, 0))

    def terms(self, run, phase):
        list(run.model.parameters())[-1].data.zero_()
        return []

    def consolidate(self, run, phase, trace):
        hidden = 9 * (run.visit < 3) if self.late else 3
        list(run.model.parameters())[-1].data[:hidden] = -100


def winners():
    return tomllib.loads(Path("results/tuning/best.toml").read_text())["runs"]


def test_the_grid_adds_a_midpoint_and_writes_a_study(cli):
    line = f"tune {TINY} --strategy xdg+test_tune:Shrink --strategy finetune --set steps=80"
    ended = cli(f"{line} --prune")
    assert ended.code == 0
    assert ended.err.count("Shrink.keep=") == 7
    assert ended.err.count("pruned") >= 3
    assert "one of them might have won" in ended.out
    assert winners()[0]["set"] == {"Shrink.keep": 1.0, "steps": 80, "hidden": 80, "n_tasks": 4}
    assert {run.config["score_on"] for run in clbench.load("results/tuning")} == {"validation"}
    assert cli("run results/tuning/best.toml").code == 0
    assert [run.config["score_on"] for run in clbench.load("results/runs")] == ["test"] * 2


def test_a_late_winner_is_lost_only_by_pruning():
    settings = {"steps": 80, "hidden": 80, "n_tasks": 4, "learning_rate": 0.01}
    found = [
        clbench.tune("pdigits20", [["xdg", Recovers]], settings=settings, quiet=True, **options)
        for options in ({"prune": True}, {})
    ]
    assert [tuning.best["Recovers.late"].item() for tuning in found] == [0, 1]


def test_the_study_keeps_the_winner_of_each_protocol_and_length(cli):
    line = f"tune {TINY} --strategy si --set steps=2 --param si.c=1"
    for change in ("", "--set si.damping=0.5", "--tasks 2", "--set hidden=9", "--param si.c=3"):
        assert cli(f"{line} {change}").code == 0
    assert [block["set"]["si.c"] for block in winners()] == [1, 1, 1, 3]
    assert [block["searched"].get("tasks") for block in winners()] == [None, 2, None, None]


def test_a_log_that_was_cut_short_loses_nothing(cli, monkeypatch):
    line = f"tune {TINY} --strategy finetune --set optimizer=sgd --param learning_rate=0.1,1e30,1"
    first = cli(line)
    assert "diverged" in first.out
    (log,) = Path("results").rglob("search-*.log")
    log.write_bytes(log.read_bytes()[:-20])
    monkeypatch.setattr(Job, "_training", None)  # Nothing may train again.
    assert cli(line).out == first.out


def test_an_error_is_never_taken_for_a_bad_value():
    @dataclass
    class Faulty(clbench.Strategy):
        c: int = clbench.option(1, "", grid=(0, 1))

        def consolidate(self, run, phase, trace):
            return run.visit and 1 / self.c

    with pytest.raises(ZeroDivisionError):
        clbench.tune("pdigits20", Faulty, settings={"steps": 2, "n_tasks": 2}, jobs=1, quiet=True)


def test_winners_that_no_file_can_hold_still_run():
    data = [TensorDataset(torch.randn(40, 3), torch.arange(40) % 4) for _ in "ab"]
    settings = {"data": tuple(data), "n_tasks": 2, "steps": 2, "hidden": 4}
    params = {"learning_rate": [0.1, 0.2]}
    tuning = clbench.tune("split", SI(c=7), settings=settings, params=params | {"si.c": 5})
    assert "best.toml lacks si" in repr(tuning)
    (run,) = clbench.run_all(tuning, quiet=True)
    assert (run.config["si.c"], run.config["score_on"]) == (5, "test")
    assert run.config["learning_rate"] == tuning.best["learning_rate"].item()


def test_a_vast_grid_is_refused_at_once():
    params = {key: range(1, 1000) for key in ("steps", "hidden", "batch_size")}
    with pytest.raises(clbench.ClbenchError, match="997,002,999 runs"):
        clbench.tune("pdigits20", "finetune", params=params)


def test_the_midpoint_lies_toward_the_better_neighbour():
    axes = {"damping": Axis((0.001, 0.01)), "c": Axis((0.01, 0.02, 0.05))}
    scored = [({"damping": 0.01, "c": c}, s) for c, s in [(0.01, 0.8), (0.02, 0.95), (0.05, 0.9)]]
    scored.append(({"damping": 0.001, "c": 0.01}, 0.94))
    assert midpoints(axes, scored) == [{"damping": 0.01, "c": 0.035}]
    assert [point["c"] for point in midpoints(axes, scored[1:])] == [0.015, 0.035]
    assert parse_axis("0.01:100", float).values == (0.01, 0.1, 1, 10, 100)


def test_a_sampled_search_resumes_to_the_unbroken_one(cli, monkeypatch):
    pytest.importorskip("optuna")
    line = f"tune {TINY} --strategy si --param si.c=0.01:10 --param optimizer=adam,sgd"
    line += " --trials 7 --tasks 2"
    usual, trained = Job._training, []

    def interrupted(job, *arguments):
        trained.append(job)
        return usual(job, *arguments) if len(trained) != 4 else sys.exit(130)

    with monkeypatch.context() as patch:
        patch.setattr(Job, "_training", interrupted)
        assert cli(line).code == 130
        resumed = cli(line)
    assert len(trained) == 8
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
