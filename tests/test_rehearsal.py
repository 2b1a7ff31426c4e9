"""The buffer, the methods that use it, and the metrics by which papers compare them."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from made_up import coloured_squares
from support import CLOSE, learner_of, same, train, weights
from torch import nn
from torch.nn.functional import binary_cross_entropy, cross_entropy, mse_loss, normalize, one_hot

import clbench
from clbench.results.pooled import pooled_metrics
from clbench_strategies.icarl import herd

DATA = coloured_squares(6)
BY_CLASS = {"data": DATA, "n_tasks": 3, "hidden": 12, "batch_size": 8, "setting": "class"}
SGD = {"optimizer": "sgd", "learning_rate": 0.1}


def offering(run, buffer, task=0, size=8, seed=0):
    """Return a function that offers some of a task's examples, each with its position."""
    phase = replace(run.scenario.phase(run.tasks[task]), batch_size=size)
    offer = buffer.offering(phase, torch.Generator().manual_seed(seed))
    return lambda at: offer(clbench.Step(run.model, phase, 0, None, positions=at), position=at)


def test_the_reservoir_is_uniform():
    run, kept, trials = learner_of("finetune").run, torch.zeros(20), 1000
    for seed in range(trials):
        buffer = clbench.Buffer(run, 3)
        for number, positions in enumerate(torch.arange(20).split(8)):
            offering(run, buffer, seed=3 * seed + number)(positions)
        held = buffer.stored["position"][:3]
        assert len(held.unique()) == len(buffer) == 3
        kept[held] += 1
    # Without replacement, each count's variance is less by (20 - 3) / (20 - 1).
    chi_squared = ((kept - 150) ** 2 / 150).sum() * 19 / 17
    assert chi_squared < 43.8  # The 99.9th percentile for 19 degrees of freedom.


@pytest.mark.parametrize(
    ("scenario", "settings", "stored"),
    [
        ("pdigits20", {}, torch.uint8),
        ("split", BY_CLASS, torch.uint8),
        ("permuted", BY_CLASS, torch.uint8),
        ("split", BY_CLASS | {"shuffle": False}, torch.float32),
    ],
)
def test_a_buffer_gives_each_example_as_its_task_does(scenario, settings, stored):
    run = learner_of("finetune", scenario, settings).run
    if stored is torch.float32:
        run.tasks[1].transform = lambda x: x.float().sqrt()
    reservoir, balanced = clbench.Buffer(run, 12), clbench.Buffer(run, 12)
    for task in run.tasks[:2]:
        offering(run, reservoir, task.index)(torch.arange(8))
        balanced.balance(task, torch.arange(8), position=torch.arange(8))
    for buffer in reservoir, balanced:
        (drawn,) = buffer.batches()
        assert (len(drawn.y), buffer.stored["x"].dtype) == (12, stored)
        assert set(drawn.tasks.tolist()) == {0, 1}
        for x, y, index, position in zip(
            drawn.x, drawn.y, drawn.tasks, drawn["position"], strict=True
        ):
            batch = run.tasks[index].take(run.tasks[index].train, position[None])
            assert torch.equal(batch.x[0], x)
            assert batch.y == y


def test_a_draw_has_no_repeats_and_masks_the_empty_places():
    run = learner_of("finetune", "split", BY_CLASS | {"augment": "crop"}).run
    buffer = clbench.Buffer(run, 20)
    draw = buffer.drawing(run.scenario.phase(run.tasks[0]), 8, torch.Generator().manual_seed(0))
    offering(run, buffer)(torch.arange(5))
    first, second = draw(), draw()
    assert len(first.y) == 8
    assert sorted(first["position"][first.mask].tolist()) == [0, 1, 2, 3, 4]
    one, other = (own.at(own.mask) for own in (first, second))
    assert not torch.equal(*(own.x[own["position"].argsort()] for own in (one, other)))
    offering(run, buffer)(torch.arange(5, 13))
    draws = [draw() for _ in range(30)]
    assert all(own.mask.all() and len(own["position"].unique()) == 8 for own in draws)
    assert len(torch.cat([own["position"] for own in draws]).unique()) == 13


def test_classes_share_the_budget_and_keep_their_first_examples():
    run = learner_of("finetune", "split", BY_CLASS).run
    buffer, (first, second, _) = clbench.Buffer(run, 10), run.tasks
    buffer.balance(first, torch.arange(50), position=torch.arange(50))
    assert buffer.stored["position"].tolist() == list(range(10))  # Its two classes alternate.
    buffer.balance(second, torch.tensor([0, 1, 3, 5, 7]), position=torch.tensor([0, 1, 3, 5, 7]))
    assert buffer.stored["position"].tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 3, 5]
    learner = learner_of("replay", "split", BY_CLASS | {"steps": 2, "replay.buffer": 12})
    train(learner, 3)
    assert learner.strategies["replay"].memory.stored["y"].bincount().tolist() == [2] * 6


def er(f, new, stored, old):
    return cross_entropy(torch.cat([f(new), f(stored)]), torch.cat([new.y, stored.y]))


def er_ace(f, new, stored, old):
    outputs = torch.cat([f(new).index_fill(1, old, -torch.inf), f(stored)])
    return cross_entropy(outputs, torch.cat([new.y, stored.y]))


def der(f, new, stored, old):
    return cross_entropy(f(new), new.y) + 0.3 * mse_loss(f(stored), stored.logits)


def derpp(f, new, stored, old):
    return der(f, new, stored, old) + 0.7 * cross_entropy(f(stored), stored.y)


@pytest.mark.parametrize(
    ("name", "loss", "setting"),
    [
        ("er", er, "class"),
        ("er-ace", er_ace, "class"),
        ("der", der, "class"),
        ("derpp", derpp, "class"),
        ("xdg+er", er, "task"),
        ("xdg+derpp", derpp, "task"),
    ],
)
def test_the_equations(name, loss, setting):
    """A draw as large as the buffer is all of it, and this one has room for every example."""
    own = name.removeprefix("xdg+")
    given = {"buffer": 100, "replayed": 100, "alpha": 0.3, "beta": 0.7}
    given = dict(list(given.items())[: 2 + own.startswith("der") + (own == "derpp")])
    settings = BY_CLASS | SGD | {"epochs": 1, "setting": setting}
    settings |= {f"{own}.{key}": value for key, value in given.items()}
    learner, twin = (learner_of(name, "split", settings) for _ in range(2))
    model, stored = twin.run.model, None
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def f(batch):
        return torch.cat(
            [model(x[None], int(t)) for x, t in zip(batch.x, batch.tasks, strict=True)]
        )

    for index, batches in enumerate(train(learner, 2, pause_every=1).batches):
        for new in batches:
            new.tasks = torch.full_like(new.y, index)
            new.logits, old = f(new).detach(), torch.arange(2 * index)
            optimizer.zero_grad()
            (loss(f, new, stored, old) if stored else cross_entropy(f(new), new.y)).backward()
            optimizer.step()
            stored = stored.join(new) if stored else new
    torch.testing.assert_close(weights(learner), weights(twin), **CLOSE)


@pytest.mark.parametrize(("name", "passes"), [("er", [16]), ("derpp", [8, 8, 8])])
def test_batch_statistics_are_joint_in_er_and_apart_in_der(name, passes):
    network = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(192), nn.Linear(192, 6))
    learner = learner_of(name, "split", BY_CLASS | {"network": network, "steps": 2})
    sizes = []
    learner.run.model.network[1].register_forward_hook(lambda _, x, y: sizes.append(len(y)))
    train(learner, 1)
    assert sizes == [8, *passes]


@pytest.mark.parametrize("name", ["er", "er-ace", "der", "derpp"])
def test_an_empty_buffer_is_fine_tuning(name):
    settings = BY_CLASS | {"steps": 5}
    learners = (
        learner_of("finetune", "split", settings),
        learner_of(name, "split", settings | {f"{name}.buffer": 0}),
    )
    for learner in learners:
        train(learner, 2)
    assert same(*map(weights, learners))


def test_herding_by_hand():
    # The mean is (2, 1), and the k-th choice should bring the sum to k times that. So it wants
    # (2, 1) and takes (1, 1); wants (3, 1) and takes (3, 0); wants (2, 2) and takes (0, 3), as
    # (1, 1) is gone; wants (4, 0) and takes (6, 1). By distance to the mean, (0, 0) would be third.
    features = torch.tensor([[0.0, 0], [3, 0], [0, 3], [1, 1], [6, 1]])
    assert herd(features, 9).tolist() == [3, 1, 2, 4, 0]
    assert herd(features, 2).tolist() == [3, 1]


def features_of(model, x):
    layers = model.network.layers
    return normalize(layers["hidden2"](layers["hidden1"](x.flatten(1).double()).relu()).relu())


def test_icarl_distils_and_predicts_the_nearest_mean():
    settings = BY_CLASS | SGD | {"epochs": 2, "icarl.buffer": 8}
    learner, twin = (learner_of("icarl", "split", settings) for _ in range(2))
    model, exemplars = twin.run.model, []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for index, batches in enumerate(train(learner, 2, pause_every=1).batches):
        teacher, old, task = copy.deepcopy(model), 2 * index, twin.run.tasks[index]
        assert sum(len(batch.y) for batch in batches) == 2 * (50 + 8 * index)
        for batch in batches:
            targets = one_hot(batch.y, old + 2).double()
            targets[:, :old] = teacher(batch.x, 0).detach().sigmoid()[:, :old]
            optimizer.zero_grad()
            binary_cross_entropy(model(batch.x, 0).sigmoid()[:, : old + 2], targets).backward()
            optimizer.step()
        (own,) = task.batches(task.train)
        for x in own.x[own.y == old], own.x[own.y == old + 1]:
            exemplars.append(x[herd(features_of(model, x).detach(), 4)])
    means = normalize(torch.stack([features_of(model, x[:2]).mean(0) for x in exemplars]))
    x = torch.from_numpy(DATA[1][0]) / 255
    distances, scores = torch.cdist(features_of(model, x), means), learner.run.model(x, None)
    assert torch.equal(scores.argmax(1), distances.argmin(1))
    assert len(scores.argmax(1).unique()) > 2


def test_pooled_metrics_by_hand():
    matrix = np.array([[0.9, 0.0, np.nan], [0.5, 1.0, 0.0], [0.2, 0.6, 0.8]])
    found = pooled_metrics(matrix, [0, 1, 2], [10, 30, 60])
    assert found["pooled_accuracy"] == pytest.approx(0.68)
    assert found["average_incremental_accuracy"] == pytest.approx((0.9 + 0.875 + 0.68) / 3)
    matrix[1, 0] = np.nan
    assert pooled_metrics(matrix, [0, 1, 2], [10, 30, 60])["average_incremental_accuracy"] is None


def test_a_class_incremental_run_and_its_report(run):
    settings = BY_CLASS | {"epochs": 3, "first_task": 4, "learning_rate": 0.01}
    settings |= {"curve_every": 10, "curve_seen": True}
    result = run("icarl", "split", settings, keep_model=True)
    model, (x, y) = clbench.load_model(result, settings=settings), DATA[1]
    names = [int(n) for own in result.record["classes"] for n in own["outputs"].values()]
    predicted = np.array(names)[model(torch.from_numpy(x) / DATA[0][0].max(), None).argmax(1)]
    assert result.metrics["pooled_accuracy"] == pytest.approx((predicted == y).mean())
    by_class = result.class_accuracy.droplevel("task").to_dict()
    assert by_class == pytest.approx({str(c): (predicted[y == c] == c).mean() for c in range(6)})
    assert result.first(2).class_accuracy.empty
    text = str(clbench.report([result]))
    assert text.index("pooled") < text.index("incremental ") < text.index("average")
    assert "forward" not in text
    assert "forward" in str(clbench.report([result], metrics=["forward_transfer"]))


def test_the_curve_on_all_seen_classes_ends_at_the_matrix_even_under_compaction(run):
    result = run("xdg", settings={"curve_every": 7, "curve_seen": True}, tasks=3)
    ends = [curve["seen"][-1] for curve in result.record["curves"]]
    assert ends == pytest.approx([result.first(n).metrics["pooled_accuracy"] for n in (1, 2, 3)])
    first = result.record["curves"][0]
    assert first["seen"] == first["scores"]
    assert 0 < result.metrics["anytime_accuracy"] < 1


def test_the_published_recipe_on_a_resnet_is_captured(tiny):
    settings, data_dir = tiny("seq-cifar10")
    settings |= {"network": "resnet18", "steps": 4, "batch_size": 2, "derpp.replayed": 2}
    learner = learner_of("derpp", "seq-cifar10", settings, data_dir=data_dir)
    assert train(learner, 1).plans[-1].capture
    assert learner.run.model.network.bn1.num_batches_tracked == 1 + 3 * 3
