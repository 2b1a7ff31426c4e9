"""Runs that train in the same kernels keep their own streams, results and checkpoints."""

from pathlib import Path

import pytest
import torch
from support import TINY, Recorder, learner_of, train, weights, write_omniglot

import clbench
from clbench.engine import driver

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CLOSE = {"rtol": 1e-7, "atol": 1e-9}


@pytest.fixture
def sizes(monkeypatch):
    """The size of each stack that is trained."""
    found, usual = [], driver.train_stacked
    monkeypatch.setattr(
        driver, "train_stacked", lambda works: found.append(len(works)) or usual(works)
    )
    return found


def train_together(learners, visits):
    for _ in range(visits):
        for ended in driver.together([learner.learning(Recorder()) for learner in learners]):
            if isinstance(ended, Exception):
                raise ended


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("strategy", "scenario", "settings"),
    [
        ("xdg+context+si", "pdigits20", {}),
        ("xdg+si", "pdigits20", {"reset_optimizer": False, "heads": "per-task"}),
        ("si+ewc-multi", "pdigits20", {"optimizer": "sgd", "ewc-multi.examples": 9}),
        ("xdg+si", "omniglot50", {"steps": 5, "channels": 10, "batch_size": 4}),
    ],
)
def test_a_stack_equals_its_runs_on_the_reference(
    strategy, scenario, settings, device, sizes, tmp_path
):
    where = {"device": device, "data_dir": write_omniglot(tmp_path) if "omni" in scenario else None}
    variants = [(0, 0.5), (0, 0), (int(scenario == "pdigits20"), 3)]
    stacked, plain = (
        [
            learner_of(strategy, scenario, settings | {"si.c": c}, seed=seed, **how, **where)
            for seed, c in variants
        ]
        for how in ({"stacked": True}, {"engine": "reference"})
    )
    train_together(stacked, 3)
    assert sizes == [3] * 3
    for ours, reference in zip(stacked, plain, strict=True):
        train(reference, 3)
        torch.testing.assert_close(weights(ours), weights(reference), **CLOSE)
        torch.testing.assert_close(
            *(own.strategies["si"].importance for own in (ours, reference)), **CLOSE
        )


def test_a_runs_dropout_does_not_depend_on_its_company():
    def last_of(seeds, dropout=0.5):
        settings = {"dropout": dropout, "input_dropout": 0.2}
        learners = [learner_of("si", settings=settings, seed=seed, stacked=True) for seed in seeds]
        train_together(learners, 2)
        return weights(learners[-1])["network.layers.output.weight"]

    torch.testing.assert_close(last_of([1, 2, 0]), last_of([0]), **CLOSE)
    assert not torch.allclose(last_of([0]), last_of([0], dropout=0))


def test_stacked_runs_resume_from_different_tasks(cli, sizes):
    line = f"run {TINY} --strategy xdg+si --stack 3"
    cli(f"{line} --seeds 2 --tasks 2 --out broken")
    assert cli(f"{line} --seeds 3 --out broken").code == 0
    assert sizes == [2, 2, 1, 1, 3, 3]
    cli(f"{line} --seeds 3 --out whole")
    for resumed, whole in zip(clbench.load("broken"), clbench.load("whole"), strict=True):
        assert resumed.matrix.equals(whole.matrix)
        assert whole.record["executions"][0]["stacked"]


def test_one_run_of_a_stack_diverges_alone(cli, sizes):
    Path("study.toml").write_text("set.si.c = [0.1, 1e30]")
    assert cli(f"run study.toml {TINY} --strategy si --set optimizer=sgd --stack 2").code == 1
    assert sorted(result.status for result in clbench.load("results")) == ["failed", "finished"]
    assert sizes == [2, 2, 1, 1]


def test_it_is_off_by_default_on_a_cpu_and_for_code_terms(cli, sizes):
    cli(f"run {TINY} --strategy si --seeds 2")
    assert sizes == []
    assert (
        "no stacking, as a strategy runs its own code"
        in cli(f"run {TINY} --strategy lwf --seeds 2 --stack 2").err
    )
    assert sizes == [2]


def test_learning_curves_leave_a_stack_unchanged(cli):
    for out, every in [("plain", 0), ("curved", 5)]:
        cli(f"run {TINY} --strategy si --seeds 2 --stack 2 --set curve_every={every} --out {out}")
    assert clbench.load("plain")[1].matrix.equals(clbench.load("curved")[1].matrix)
