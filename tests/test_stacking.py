"""Runs that train in the same kernels keep their own streams, results and checkpoints."""

from pathlib import Path

import pytest
import torch
from support import CLOSE, TINY, learner_of, train, train_together, weights

import clbench
from clbench.engine import loop


@pytest.fixture
def sizes(monkeypatch):
    """The size of each stack that is trained."""
    found, usual = [], loop._capture
    monkeypatch.setattr(loop, "_capture", lambda stack: found.append(len(stack)) or usual(stack))
    return found


def test_runs_with_other_strengths_share_a_stack(sizes):
    stacked, alone = (
        [learner_of("xdg+si", settings={"si.c": c}, stacked=stack) for c in (0.5, 3)]
        for stack in (True, False)
    )
    train_together(stacked, 3)
    assert sizes == [2] * 3
    for ours, reference in zip(stacked, alone, strict=True):
        train(reference, 3)
        torch.testing.assert_close(weights(ours), weights(reference), **CLOSE)


def test_runs_whose_code_holds_other_numbers_do_not(sizes):
    learners = [learner_of("lwf", settings={"lwf.strength": s}, stacked=True) for s in (2, 3, 2)]
    train_together(learners, 2)
    assert sizes == [3, 2, 1]


def test_a_run_that_ends_early_leaves_the_others_to_go_on(sizes):
    class StopsBySeed(clbench.Strategy):
        def terms(self, run, phase):
            yield clbench.Periodic(10, lambda step: step.index > 10 * run.streams.seed)

    stacked, alone = (
        [learner_of(StopsBySeed, settings={"steps": 23}, seed=n, stacked=stack) for n in range(3)]
        for stack in (True, False)
    )
    train_together(stacked, 1)
    assert sizes == [3, 2, 1]
    assert [train(learner, 1).traces[0].steps for learner in alone] == [10, 20, 23]
    torch.testing.assert_close(*(list(map(weights, own)) for own in (stacked, alone)), **CLOSE)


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


def test_code_that_is_not_declared_static_trains_alone(cli, sizes):
    line = f"run {TINY} --strategy test_engine:WeightDecay --seeds 2 --stack 2"
    said = cli(line).err
    assert "WeightDecay can't be stacked" in said
    assert "no capture, as an ExtraLoss isn't declared static" in said
    assert set(sizes) == {1}


def test_learning_curves_leave_a_stack_unchanged(cli):
    for out, every in [("plain", 0), ("curved", 5)]:
        cli(f"run {TINY} --strategy si --seeds 2 --stack 2 --set curve_every={every} --out {out}")
    assert clbench.load("plain")[1].matrix.equals(clbench.load("curved")[1].matrix)
