"""Masks on weights forget exactly nothing, and projected updates are orthogonal to their bases."""

from dataclasses import replace

import pytest
import torch
from support import CLOSE, Recorder, learner_of, train, weights
from torch import nn

from clbench import Refused, Strategy
from clbench.config.spec import Resolver
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.learner import Learner
from clbench_strategies.gpm import _rows
from clbench_strategies.gpm_basis import Inputs, _grown
from clbench_strategies.packnet import Owners

FIRST = "network.layers.hidden1.weight"
HEAVY = {"optimizer": "sgd", "learning_rate": 0.05, "momentum": 0.9, "weight_decay": 0.05}
OPTIMISERS = [
    HEAVY | {"reset_optimizer": False},
    HEAVY | {"heads": "per-task"},
    {"optimizer": "adam", "weight_decay": 0.05, "heads": "per-task", "reset_optimizer": False},
]


class Convolutional(Strategy):
    def network(self, run):
        convolution = nn.Conv2d(1, 4, 3, stride=2, padding=1)
        layers = nn.Unflatten(1, (1, 8, 8)), convolution, nn.BatchNorm2d(4), nn.ReLU()
        outputs = run.tasks[-1].head.stop if run.tasks[-1].head else 10
        return nn.Sequential(nn.Flatten(), *layers, nn.Flatten(), nn.Linear(64, outputs))


def logits(learner, task):
    own, model = learner.run.tasks[task], learner.run.model
    with learner.run.evaluating(model):
        return model(own.take(own.scored, torch.arange(32)).x, task)


@pytest.mark.parametrize("settings", OPTIMISERS)
@pytest.mark.parametrize("others", [[], [Convolutional], ["si"]])
@pytest.mark.parametrize("name", ["packnet", "supsup"])
def test_later_tasks_change_no_bit_of_earlier_outputs(name, others, settings):
    learner = learner_of([name, *others], settings=settings | {"dropout": 0.2})
    when_learned = []
    for task in range(4):
        untaught = logits(learner, task)
        train(learner, 1)
        when_learned.append(logits(learner, task))
        assert not torch.allclose(untaught, when_learned[-1])
    assert all(torch.equal(logits(learner, task), when_learned[task]) for task in range(4))


@pytest.mark.parametrize("name", ["packnet", "supsup"])
def test_a_task_is_scored_with_the_weights_that_it_trained_with(name):
    class Last(Recorder):
        def stepped(self, step):
            self.logits = logits(learner, step.phase.task.index)

    learner = learner_of(name, settings={"steps": 150, "learning_rate": 0.01, "optimizer": "adam"})
    for task in range(2):
        learner.learn(last := Last(pause_every=0))
        torch.testing.assert_close(last.logits, logits(learner, task), **CLOSE)
        assert learner.scorer.score(learner.run.tasks[task])["accuracy"] > 0.8


def test_packnet_keeps_the_largest_free_weights_in_equal_shares():
    learner = learner_of("packnet", settings={"packnet.retraining": 0})
    owners, start = learner.strategies["packnet"].owners, weights(learner)[FIRST]
    trained = (start + train(learner, 1).traces[0].displacement[FIRST]).abs()
    kept = owners.up_to(FIRST, 0).bool()
    assert trained[kept].min() > trained[~kept].max()
    assert torch.equal(weights(learner)[FIRST][~kept], start[~kept])
    train(learner, 3)
    assert [owners.up_to(FIRST, task).sum() for task in range(4)] == [1280, 2560, 3840, 5120]


def test_packnets_retraining_is_part_of_the_budget():
    assert [trace.steps for trace in train(learner_of("packnet"), 2).traces] == [4, 2, 4, 2]


def test_packnets_owners_are_binary_numbers():
    model = learner_of("finetune").run.model
    owners, wanted = Owners(model, 11), torch.arange(80 * 64).view(80, 64) % 12
    for task in range(11):
        owners.give(FIRST, wanted == task, task)
    for task in range(-1, 11):
        assert torch.equal(owners.up_to(FIRST, task).bool(), wanted <= task)


def test_masks_are_stored_as_bits():
    masked = 64 * 80 + 80 * 80 + 80 * 10
    # Four tasks have a bit each, or a number from 0 to 4, which biases have too.
    for name, size in (("supsup", 4 * masked // 8), ("packnet", 3 * (masked // 8 + 10 + 10 + 2))):
        learner = learner_of(name)
        train(learner, 2)
        assert learner.kept_bytes() == size


def test_supsup_never_moves_its_signed_constants():
    learner = learner_of("supsup", settings=HEAVY)
    before = weights(learner)
    train(learner, 2)
    torch.testing.assert_close(weights(learner), before, rtol=0, atol=0)
    assert before[FIRST].unique().tolist() == pytest.approx([-(32**-0.5), 32**-0.5])


def test_a_second_visit_goes_on_from_supsups_mask_and_is_refused_by_packnet():
    def revisiting(name):
        spec = Resolver("pdigits20", name).resolve({"steps": 1, "learning_rate": 1e-12})
        execution = Execution.choose(device="cpu")
        return Learner(spec, replace(Job(spec, execution).curriculum, order=[0, 1, 0]), execution)

    with pytest.raises(Refused, match="second visit"):
        revisiting("packnet")
    train(learner := revisiting("supsup"), 1)
    first = logits(learner, 0)
    train(learner, 2)
    assert torch.equal(logits(learner, 0), first)


@pytest.mark.parametrize(
    ("others", "settings"),
    [
        ([], {"optimizer": "sgd", "learning_rate": 0.1, "batch_size": 4}),
        ([], {"optimizer": "adam", "batch_size": 4}),
        *(([], settings) for settings in OPTIMISERS),
        (["si", "lwf"], HEAVY | {"weight_decay": 0}),
        ([Convolutional], HEAVY),
    ],
)
def test_every_step_of_gpm_is_orthogonal_to_its_bases(others, settings):
    class Path(Recorder):
        def stepped(self, step):
            path.append(weights(learner))

    learner = learner_of(
        ["gpm", *others], settings=settings | {"gpm.energy": 0.8, "gpm.first_energy": 0.7}
    )
    train(learner, 1)
    for _ in range(2):
        bases, path = dict(learner.strategies["gpm"].bases), [weights(learner)]
        learner.learn(Path())
        heads = settings.get("heads") == "per-task"
        assert (len(path), len(bases)) == (7, 2 if heads or Convolutional in others else 3)
        for name in path[0]:
            steps = torch.stack([own[name] for own in path]).diff(dim=0)
            if name in bases:
                basis = bases[name]
                torch.testing.assert_close(basis.T @ basis, torch.eye(basis.shape[1]).double())
                assert (steps.flatten(2) @ basis).abs().max() < 1e-12 < 1e-7 < steps.abs().max()
            else:
                assert bool(steps.any()) == (heads and "output" in name)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_projecting_the_inputs_equals_projecting_the_gradient(optimizer):
    settings = {"optimizer": optimizer, "batch_size": 4, "gpm.first_energy": 0.7}
    fast, plain = (learner_of("gpm", settings=settings, engine=e) for e in ("auto", "reference"))
    assert all(plan.capture for plan in train(fast, 3).plans)
    train(plain, 3)
    assert not fast.engine.setbacks
    torch.testing.assert_close(weights(fast), weights(plain), **CLOSE)


def test_a_basis_grows_by_the_fewest_vectors_that_reach_the_energy():
    moment, axes = torch.diag(torch.tensor([50.0, 30, 15, 4, 1])), torch.eye(5)
    assert torch.equal(_grown(axes[:, :0], moment, 0.9).abs(), axes[:, :3])
    assert torch.equal(_grown(axes[:, [1, 3]], moment, 0.8).abs(), axes[:, [1, 3, 0]])
    assert torch.equal(_grown(axes[:, :2], moment, 0.75), axes[:, :2])


@pytest.mark.parametrize("repeats", [1, 3], ids=["fewer inputs than columns", "more"])
@pytest.mark.parametrize(
    ("before", "energy", "after"),
    [([], 0.9, [0, 1, 2]), ([1, 3], 0.8, [1, 3, 0]), ([0, 1], 0.75, [0, 1]), ([7], 0.4, [7, 0])],
)
def test_a_basis_grows_alike_from_few_inputs_and_from_many(before, energy, after, repeats):
    axes = torch.linalg.qr(torch.randn(9, 9, generator=torch.manual_seed(0)).double()).Q
    inputs, squares = Inputs(), torch.tensor([50.0, 30, 15, 4, 1])
    for _ in range(repeats):
        inputs.add((axes[:, :5] * squares.sqrt()).T)
    grown = inputs.grown(axes[:, before], energy)
    torch.testing.assert_close((axes.T @ grown).abs(), torch.eye(9).double()[:, after])


@pytest.mark.parametrize(
    "form", [{"stride": 2, "padding": 1}, {"padding": "same", "padding_mode": "reflect"}]
)
def test_a_convolutions_patches_are_what_its_filters_read(form):
    layer, x = nn.Conv2d(2, 3, 3, bias=False, **form), torch.randn(2, 2, 6, 6)
    outputs = layer(x).movedim(1, -1).reshape(-1, 3)
    torch.testing.assert_close(_rows(layer, x) @ layer.weight.flatten(1).T, outputs)
