"""A user's own modules and datasets, in the forms that PyTorch and Hugging Face give them."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import learner_of, same, train, weights
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import clbench
from clbench import ClbenchError
from clbench.engine import midphase
from clbench_scenarios.custom.base import Permuted, Split

CENTRES = 1.5 * torch.randn(8, 12, generator=torch.Generator().manual_seed(0))
FACTORY = """
from torch import nn

def small(outputs, shape):
    return nn.Sequential(nn.Linear(shape[0], 16), nn.ReLU(), nn.Linear(16, outputs))

def needy(width):
    return nn.Linear(12, width)

def narrow():
    return nn.Linear(5, 4)

def nothing():
    pass
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    yield
    sys.modules.pop("nets", None)


def blobs(each, classes=4):
    y = torch.arange(classes).repeat_interleave(each)
    return CENTRES[y] + torch.randn(len(y), 12), y


def own(**settings):
    data = TensorDataset(*blobs(30)), TensorDataset(*blobs(20))
    small = {"n_tasks": 2, "steps": 30, "batch_size": 16, "learning_rate": 0.03, "shuffle": False}
    return {"data": data} | small | settings


def stored(data):
    found = Split(data=data).read(Path())
    return [t.tolist() for part in (found.train, found.scored) for t in (part.x, part.labels)]


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: [{"pixel_values": a, "label": b, "id": 7} for a, b in zip(x, y, strict=True)],
        lambda x, y: DataLoader(TensorDataset(x, y), 7, shuffle=True, drop_last=True),
        lambda x, y: DataLoader([{"z": a, "labels": b} for a, b in zip(x, y, strict=True)], 7),
        lambda x, y: DataLoader(
            TensorDataset(x.repeat(2, 1), y.repeat(2)), sampler=SubsetRandomSampler(range(len(x)))
        ),
        lambda x, y: TensorDataset(x.bfloat16(), y),
        lambda x, y: (x.numpy(), y.tolist()),
    ],
)
def test_every_form_of_a_dataset_gives_the_same_examples(form):
    splits = [(x.bfloat16().float(), y) for x, y in (blobs(10), blobs(5))]
    assert stored(tuple(form(*split) for split in splits)) == stored(
        tuple(TensorDataset(*split) for split in splits)
    )


def test_items_without_a_label_are_explained():
    with pytest.raises(ClbenchError, match=r"keys \['a', 'b'\]"):
        stored(([{"a": 1, "b": 2}], []))


def test_bfloat16_items_reach_a_module_in_its_own_precision(run):
    data = tuple(TensorDataset(x.bfloat16(), y) for x, y in (blobs(30), blobs(20)))
    settings = own(network=nn.Linear(12, 4), data=data)
    result = run("finetune", "split", settings)
    assert result.metrics["learning_accuracy"] > 0.9
    assert run("finetune", "split", settings).folder == result.folder


def test_lazy_layers_work(run):
    assert run("si", "split", own(network=nn.LazyLinear(4))).metrics["learning_accuracy"] > 0.9


def test_the_run_records_each_outputs_class(run):
    names = [f"kind-{letter}" for letter in "abcdefghijklmnop"]
    data = tuple([(torch.randn(12), name) for name in names * size] for size in (3, 2))
    for setting, first in {"task": 8, "class": 8, "domain": 0}.items():
        record = run("finetune", "split", own(data=data, steps=1, setting=setting)).record
        outputs = {str(number): name for number, name in enumerate(names[8:], first)}
        assert record["classes"][1] == {"outputs": outputs, "train": 24, "scored": 16}


class Thawing(clbench.Strategy):
    """Trains the frozen body on the first task alone."""

    def phases(self, run, task):
        run.model.network[0].requires_grad_(run.visit == 0)
        yield run.scenario.phase(task)
        run.model.network[0].requires_grad_(False)


@pytest.mark.parametrize(("strategy", "saved"), [("lwf", False), (Thawing, True)])
def test_a_frozen_body_is_saved_only_if_it_changed(strategy, saved):
    body = nn.Linear(12, 3000).requires_grad_(False)
    settings = own(network=nn.Sequential(body, nn.Linear(3000, 4)), steps=2)
    first, resumed, other = (learner_of(strategy, "split", settings) for _ in range(3))
    train(first, 1)
    snapshot = first.save()
    assert any(tensor.shape == (3000, 12) for tensor in snapshot.tensors.values()) == saved
    resumed.restore(snapshot)
    assert same(weights(resumed), weights(first))
    if not saved:
        other.run.model.network[0].weight[0] += 1
        with pytest.raises(ClbenchError, match=r"network\.0\.weight aren't those"):
            other.restore(snapshot)


def test_a_checkpoint_within_a_task_leaves_a_frozen_body_out_too(run, monkeypatch):
    shapes, saved = set(), midphase.saved

    def noting(state, *progress):
        shapes.update(getattr(part, "shape", None) for part in state.values())
        return saved(state, *progress)

    monkeypatch.setattr(midphase, "saved", noting)
    network = nn.Sequential(nn.Linear(12, 30).requires_grad_(False), nn.Linear(30, 4))
    run("finetune", "split", own(network=network, checkpoint_every=10), tasks=1)
    assert (4, 30) in shapes
    assert (30, 12) not in shapes


class OnTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(900, 8)

    def forward(self, x):
        return self.table(x).mean((1, 2))


@pytest.mark.parametrize("scenario", ["split", "npz", "permuted", "avalanche"])
def test_inputs_reach_a_users_module_untouched(scenario):
    x, y = torch.randint(900, (2, 16, 3, 5)), torch.arange(16) % 4
    settings = {"data": tuple(TensorDataset(part, y) for part in x), "n_tasks": 1}
    if scenario == "npz":
        np.savez("own.npz", x_train=x[0], y_train=y, x_test=x[1], y_test=y)
        scenario, settings["data"] = "split", "own.npz"
    if scenario == "avalanche":
        generators = pytest.importorskip("avalanche.benchmarks.scenarios.deprecated.generators")
        settings = {
            "benchmark": generators.tensors_benchmark([(x[0], y)], [(x[1], y)], task_labels=[0])
        }
    (task,) = learner_of("finetune", scenario, settings | {"network": OnTokens()}).run.tasks
    seen = next(task.batches(task.train)).x
    assert (seen.dtype, seen.shape) == (x.dtype, x[0].shape)
    assert torch.equal(seen.flatten(1).sort().values, x[0].flatten(1).sort().values)
    assert torch.equal(seen, x[0]) == (scenario != "permuted")


@pytest.mark.parametrize("setting", ["task", "domain", "class"])
def test_permuted_tasks_share_their_rows(setting):
    scenario = Permuted(data=own()["data"], setting=setting, n_tasks=3)
    first, _, last = scenario.curriculum(clbench.Streams(0, torch.device("cpu")), Path()).tasks
    assert last.train.rows is first.train.rows
    assert last.train.labels.unique().tolist() == [8 * (setting == "class") + n for n in range(4)]
    assert last.head == (range(8, 12) if setting == "task" else None)


def test_a_domain_that_lacks_a_class_keeps_its_labels(run):
    generators = pytest.importorskip("avalanche.benchmarks.scenarios.deprecated.generators")
    splits = ([(x, y), (x[y > 0], y[y > 0])] for x, y in (blobs(30, 3), blobs(20, 3)))
    benchmark = generators.tensors_benchmark(*splits, task_labels=[0, 0])
    settings = {"benchmark": benchmark, "setting": "domain", "steps": 40, "hidden": 64}
    assert run("finetune", "avalanche", settings).matrix.iloc[0, 1] > 0.9


@pytest.mark.parametrize("name", ["DER", "ER_ACE"])
def test_a_bridged_buffer_smaller_than_its_batch_still_replays(run, name):
    pytest.importorskip("avalanche")
    settings = own(setting="class", steps=10, hidden=32)
    small = {f"{name}.mem_size": 8, f"{name}.batch_size_mem": 16}
    forgotten = run("avalanche:Naive", "split", settings).matrix.iloc[1, 0]
    assert run(f"avalanche:{name}", "split", settings | small).matrix.iloc[1, 0] > forgotten + 0.2


@pytest.fixture
def command():
    Path("nets.py").write_text(FACTORY)
    x, y = blobs(30)
    np.savez("own.npz", x=x, y=y)
    return "--scenario split --set data=own.npz --set n_tasks=2 --set steps=60 --set network="


def test_a_factory_makes_the_network_for_each_seed(cli, command):
    assert cli(f"run {command}nets:small --strategy si --seed 1 --keep-model").code == 0
    (result,) = clbench.load_all("results")
    assert result.record["parameters"] == 13 * 16 + 17 * 4
    assert result.metrics["learning_accuracy"] > 0.9
    assert clbench.load_model(result)(CENTRES, 0).shape == (8, 2)
    first, second = (
        next(learner_of("si", "split", result.config, seed=seed).run.model.parameters())
        for seed in (0, 1)
    )
    assert not torch.equal(first, second)
    del sys.modules["nets"]
    with pytest.raises(ClbenchError, match="nets"):
        clbench.load_model(result)
    assert "nets" not in sys.modules


def test_a_factory_works_in_studies_and_in_tune_and_its_code_is_identity(cli, command):
    pytest.importorskip("optuna")
    assert cli(f"tune {command}nets:small --strategy si --set steps=3 --trials 1").code == 0
    Path("study.toml").write_text(
        'scenarios = ["split"]\nstrategies = ["si"]\n'
        '[set]\ndata = "own.npz"\nn_tasks = 2\nsteps = 3\nnetwork = "nets:small"\n'
    )
    for activation in ("ReLU", "Softsign"):
        Path("nets.py").write_text(FACTORY.replace("ReLU", activation))
        del sys.modules["nets"]
        assert cli("run study.toml --out studied").code == 0
    assert len(clbench.load_all("studied")) == 2


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ("resnet", "Did you mean 'resnet18'"),
        ("nets:smal", "Did you mean 'small'"),
        ("nest:small", "no module 'nest'"),
        ("nets:needy", "'width'"),
        ("nets:nothing", "gives a NoneType"),
        ("os:getpid", "part of Python"),
        ("nets:narrow", "fails on a batch of torch.float32 (2, 12)"),
    ],
)
def test_a_bad_factory_is_explained(cli, command, network, message):
    ended = cli(f"run {command}{network} --strategy finetune")
    assert ended.code == 2
    assert message in " ".join(ended.err.split())
