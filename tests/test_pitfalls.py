"""Faults that other continual-learning tools have shipped."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support import CLOSED_FORM, TINY, learner_of, same, small_case, start, train, weights

import clbench
from clbench.config import plugins
from clbench.core.view import View
from clbench.engine.hardware import hardware_of
from clbench.engine.update import FusedUpdate, OptimizerState, Update
from clbench.results.metrics import curve_area, metrics

BIAS = "network.layers.output.bias"
OWN = [name for name in plugins.names("strategy") if ":" not in name]
STRENGTHS = {"si": "c", "ewc": "c", "mas": "c", "lwf": "strength", "replay": "per_class"}
STRENGTHS |= {"ewc-multi": "strength", "online-ewc": "strength", "agem": "per_class"}


@pytest.mark.parametrize("kind", [Update, partial(FusedUpdate, kernel=hardware_of("cpu").update)])
@pytest.mark.parametrize(
    ("name", "settings", "gradient"),
    [
        ("si", {"si.c": 0.5}, 2 * 0.5 * 3 * 0.25),
        ("ewc", {"ewc.c": 0.5}, 2 * 0.5 * 3 * 0.25),
        ("mas", {"mas.c": 0.5}, 2 * 0.5 * 3 * 0.25),
        # These two are implicit, which divides by 1 + rate x stiffness.
        ("ewc-multi", {"ewc-multi.strength": 0.5}, 1.5 * 0.25 / (1 + 0.1 * 1.5)),
        ("online-ewc", {"online-ewc.strength": 0.5, "online-ewc.gamma": 0.9}, 1.35 * 0.25 / 1.135),
    ],
)
def test_the_penalty_pulls_a_moved_weight_back(name, settings, gradient, kind):
    learner = learner_of(name, settings=settings | {"optimizer": "sgd", "learning_rate": 0.1})
    train(learner, 1)
    model, phase = learner.run.model, learner.run.scenario.phase(learner.run.tasks[1])
    learner.strategies[name].importance[BIAS][4] = 3
    update = kind(View(model, model), phase, learner.next_terms(), OptimizerState())
    before = weights(learner)
    model.get_parameter(BIAS).data[4] += 0.25
    step = clbench.Step(model, phase, 0, None, gradients={k: 0 * w for k, w in before.items()})
    update.apply(step, dict(step.gradients))
    before[BIAS][4] += 0.25 - 0.1 * gradient
    torch.testing.assert_close(weights(learner), before)


@pytest.mark.parametrize("name", STRENGTHS)
def test_strength_zero_is_fine_tuning_and_more_changes_the_second_task(name):
    def path(strategy, settings=()):
        learner = learner_of(strategy, settings={"dropout": 0.2, "steps": 30} | dict(settings))
        return [train(learner, 1) and weights(learner) for _ in range(2)]

    plain, off, on = path("finetune"), path(name, {f"{name}.{STRENGTHS[name]}": 0}), path(name)
    assert same(off[1], plain[1])
    assert same(on[0], plain[0])
    assert not same(on[1], plain[1])


class Pushes(clbench.Strategy):
    """Its extra loss outweighs the task's, and drives that up."""

    def terms(self, run, phase):
        yield clbench.ExtraLoss(lambda step: -2 * step.loss.value)


def test_si_integrates_only_the_task_gradient_and_never_goes_negative():
    learner = learner_of(["si", Pushes])
    (trace,) = train(learner, 1).traces
    assert sum(part.sum() for part in trace.gradient_integral.values()) < -0.1
    assert all((part >= 0).all() for part in learner.strategies["si"].importance.values())


def test_divergence_names_the_task_and_the_grid_goes_on(cli):
    ended = cli(f"run {TINY} --strategy si --strategy finetune --set si.c=1e30 --set optimizer=sgd")
    assert ended.code == 1
    assert "diverged to NaN or infinity on task 'task_2'" in ended.out
    assert ["si", "0", "failed"] in map(str.split, ended.out.splitlines())
    runs = {result.strategy: result for result in clbench.load("results/runs")}
    assert (runs["si"].status, runs["si"].visits, runs["finetune"].status) == (
        "failed",
        1,
        "finished",
    )
    assert "task_2" in cli("report results/runs").out


@pytest.mark.parametrize("name", sorted(set(OWN) - {"icarl", "joint", "packnet", *CLOSED_FORM}))
def test_batches_depend_on_the_seed_alone_and_steps_keep_to_the_budget(name):
    scenario, settings = small_case(name)
    plain, other = (
        train(learner_of(own, scenario, settings), 3, pause_every=1) for own in ("finetune", name)
    )
    phases = len(other.traces) // 3
    assert [trace.steps for trace in other.traces] == [6] * 3 * phases
    for ours, theirs in zip(plain.batches, other.batches[::phases], strict=True):
        assert all(torch.equal(a.x, b.x) for a, b in zip(ours, theirs, strict=True))


def test_a_task_permutes_every_split_alike_and_the_next_one_differently():
    tests, tuning = (
        learner_of("finetune", settings={"score_on": on}).run.tasks for on in ("test", "validation")
    )
    ramp = torch.arange(64)[None]
    assert torch.equal(tests[1].transform(ramp), tuning[1].transform(ramp))
    assert (
        len(
            {tuple(task.transform(ramp)[0].tolist()) for task in tests}
            | {tuple((ramp[0] / 16).tolist())}
        )
        == 5
    )


def test_fresh_processes_write_identical_matrices(tmp_path):
    processes = [
        start(f"run {TINY} --strategy xdg+si+replay --seeds 2 --out {out}") for out in "ab"
    ]
    assert [process.wait() for process in processes] == [0, 0]
    one, other = (
        [p.read_bytes() for p in sorted(tmp_path.glob(f"{out}/*/matrix.csv"))] for out in "ab"
    )
    assert one == other
    assert one[0] != one[1]


def test_the_buffer_keeps_to_its_budget():
    learner = learner_of("replay", settings={"replay.per_class": 3})
    train(learner, 3)
    stored = learner.strategies["replay"].memory.stored
    assert (10 * stored["task"] + stored["y"]).bincount().tolist() == [3] * 30


def test_a_long_stream_shares_one_copy_of_the_data_and_memory_stays_flat():
    learner = learner_of("xdg+si", settings={"n_tasks": 1000, "steps": 1})
    assert len({task.train.x.data_ptr() for task in learner.run.tasks}) == 1
    early, late = (train(learner, visits) and learner.kept_bytes() for visits in (2, 98))
    assert early == late


def test_metrics_of_a_matrix_worked_by_hand():
    matrix = np.array([[0.8, 0.3, np.nan], [0.9, 0.7, 0.4], [0.5, 0.6, 1.0]])
    assert metrics(matrix, [0, 1, 2], [0.1, 0.2, 0.1]) == pytest.approx(
        {
            "average_accuracy": 0.7,
            "forgetting": (0.4 + 0.1) / 2,
            "backward_transfer": (-0.3 - 0.1) / 2,
            "forward_transfer": (0.1 + 0.3) / 2,
            "learning_accuracy": 2.5 / 3,
        }
    )
    assert metrics(matrix[:1, :1], [0], [0.1])["forgetting"] is None
    assert curve_area([0, 10, 30], [0.0, 0.6, 0.9]) == pytest.approx((3 + 15) / 30)


def test_metrics_with_revisits():
    matrix = np.array([[0.8, 0.3], [0.5, 0.9], [0.85, 0.7], [0.6, 0.95]])
    found = metrics(matrix, [0, 1, 0, 1], [0.1, 0.2])
    assert list(found.values()) == pytest.approx([0.775, 0.25, -0.25, 0.1, 0.9])


def test_recording_curves_leaves_the_result_unchanged(run):
    plain, curved = run("xdg+si"), run("xdg+si", settings={"curve_every": 8})
    assert plain.matrix.equals(curved.matrix)
    curve = curved.record["curves"][2]
    assert curve["steps"] == [0, 8, 16, 20]
    assert (curve["scores"][0], curve["scores"][-1]) == tuple(plain.matrix["task_3"].loc[2:3])
    assert 0.1 < curved.metrics["learning_curve_area"] < curved.metrics["learning_accuracy"]


def test_the_defaults_are_the_published_protocol(mnist_dir):
    run = learner_of("xdg+si", "pmnist100").run
    assert replace(run.scenario.phase(run.tasks[0]), task=None) == clbench.Phase(
        None, 3906, 256, clbench.Adam(0.001, frozen_clock=True)
    )
    sizes = [
        sum(p.numel() for p in m.parameters()) for m in (run.model, run.view(run.tasks[7]).model)
    ]
    assert sizes == [5_592_010, 478_410]
    assert (len(run.tasks), len(run.tasks[0].train), len(run.tasks[0].scored)) == (
        100,
        60_000,
        10_000,
    )
    assert (run.model.network.input_dropout.p, run.model.network.dropout.p) == (0.2, 0.5)
    long = learner_of("xdg+si", "pmnist500").run
    assert long.view(long.tasks[499]).model.network.layers["hidden2"].weight.shape == (167, 167)
    assert learner_of("split+context+si", "pmnist100").run.model.hidden["hidden1"] == 3665


@pytest.mark.parametrize(
    ("setting", "outputs", "top"), [("task", 2, 1), ("domain", 2, 1), ("class", 10, 9)]
)
def test_split_mnist_settings(mnist_dir, cli, setting, outputs, top):
    run = learner_of("finetune", "split-mnist", {"setting": setting}).run
    batch = run.tasks[4].sample(64, torch.manual_seed(0), None)
    assert run.model(batch.x, 4).shape == (64, outputs)
    assert batch.y.unique().tolist() == [top - 1, top]
    assert sum(len(task.scored) for task in run.tasks) == 10_000
    line = f"run --scenario split-mnist --set setting={setting} --set steps=1 --tasks 1 --strategy"
    assert f"{setting}-incremental" in cli(f"{line} finetune").out
    assert ("xdg needs task ids" in cli(f"{line} xdg").err) == (setting != "task")
