"""A training step on the CPU, against Avalanche and stock PyTorch. These need MNIST."""

import pytest
import torch
from torch import nn

import clbench
from clbench.config.spec import Resolver
from clbench.engine.cpu.process import thread_count
from clbench.runs.demand import demand_of
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.learner import Learner, Watcher

BATCH = 256


def learner_of(scenario, strategy, **settings):
    spec, execution = Resolver(scenario, strategy).resolve(settings), Execution.choose(device="cpu")
    return Learner(spec, Job(spec, execution).curriculum, execution)


def at_second_task(scenario, strategy, steps, **settings):
    """Return a function that trains one more task, with its set-up and consolidation."""
    learner = learner_of(scenario, strategy, steps=steps, **settings)
    small = demand_of(learner).small

    def learn():
        with thread_count(1 if small else None):  # As a run chooses by default.
            learner.learn(Watcher())

    learn()
    return learn


def avalanche_at_second_task(name, steps, width=2000, **arguments):
    """Avalanche by itself, on a stock network and on tensors that are permuted beforehand."""
    training = pytest.importorskip("avalanche.training")
    from avalanche.benchmarks import benchmark_from_datasets, with_classes_timeline
    from avalanche.benchmarks.utils import DataAttribute, TaskAwareClassificationDataset
    from avalanche.logging import BaseLogger
    from avalanche.training.plugins import EvaluationPlugin

    source = clbench.to_avalanche("pmnist100", settings={"n_tasks": 1}).train_stream[0].dataset
    columns = next(iter(torch.utils.data.DataLoader(source, steps * BATCH)))
    labels = {"targets": columns[1].tolist(), "targets_task_labels": [0] * len(columns[1])}
    attributes = [DataAttribute(values, key) for key, values in labels.items()]
    tensors = torch.utils.data.TensorDataset(*columns)
    dataset = TaskAwareClassificationDataset([tensors], data_attributes=attributes)
    experience = with_classes_timeline(benchmark_from_datasets(train=[dataset])).train_stream[0]
    hidden = [
        part for size in (784, width) for part in (nn.Linear(size, width), nn.ReLU(), nn.Dropout())
    ]
    model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))
    strategy = getattr(training, name)(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=BATCH,
        evaluator=EvaluationPlugin(loggers=[BaseLogger()]),
        **arguments,
    )

    def train():
        before = strategy.clock.train_iterations
        strategy.train(experience)
        assert strategy.clock.train_iterations - before == steps * strategy.train_epochs

    train()
    return train


def test_xdg_si(timed):
    timed("xdg+si", at_second_task("pmnist100", "xdg+si", 3906), 3906)


def test_scoring(timed, figures):
    """The whole run scores each task untrained, just before it, after it and after later ones."""
    learner = learner_of("pmnist100", "xdg+si")
    learner.learn(Watcher())
    tasks, scorings = learner.run.tasks[:1] * 20, 100 + 99 + 5050
    each = timed("scoring a task", lambda: learner.scorer.scores(tasks), len(tasks))
    figures["scoring 100 tasks"] = scorings * each
    if "xdg+si" in figures:
        figures["training and scoring"] = scorings * each + 100 * 3906 * figures["xdg+si"]


def test_its_five_dense_products(timed):
    x, h, w1, w2 = (
        torch.randn(shape) for shape in [(BATCH, 784), (BATCH, 400), (784, 400), (400, 400)]
    )
    timed(
        "five products",
        lambda: (x @ w1, h @ w2, x.T @ h, h.T @ h, h @ w2.T),
        rounds=300,
        warmup_rounds=20,
    )


def test_dense_si(timed):
    timed("si", at_second_task("pmnist100", "si", 200), 200)


def test_avalanche_si(timed):
    timed("avalanche si", avalanche_at_second_task("SynapticIntelligence", 50, si_lambda=1.0), 50)


# A whole task at a 60th of its size. Each side keeps its own share of work on the importance:
# 8,192 examples here, and in Avalanche one pass over the data, which training passes 16 times.
def test_ewc_task(timed):
    timed("ewc task", at_second_task("pmnist100", "ewc", 64, **{"ewc.examples": 136}), rounds=2)


def test_avalanche_ewc_task(timed):
    task = avalanche_at_second_task(
        "EWC", 4, ewc_lambda=1.0, mode="online", decay_factor=1.0, train_epochs=16
    )
    timed("avalanche ewc task", task, rounds=1)


def test_cognitive20(timed):
    timed("cognitive20", at_second_task("cognitive20", "xdg+si", 60), 60)


def test_stock_lstm(timed):
    lstm, readout = nn.LSTM(68, 256), nn.Linear(256, 9)
    optimizer = torch.optim.Adam([*lstm.parameters(), *readout.parameters()])
    x, y = torch.rand(100, BATCH, 68), torch.randint(9, (100 * BATCH,))

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(readout(lstm(x)[0]).flatten(0, 1), y).backward()
        optimizer.step()

    timed("stock lstm", step, rounds=7, warmup_rounds=2)


@pytest.mark.parametrize("name", ["gpm", "packnet", "supsup"])
def test_masks_and_projections(timed, name):
    timed(name, at_second_task("pmnist10-small", name, 2000), 2000, rounds=3)


def test_stock_gpm(timed):
    """As its authors write it: each gradient times its layer's projection matrix."""
    layers = [nn.Linear(*size, bias=False) for size in [(784, 100), (100, 100), (100, 10)]]
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    projections = [torch.eye(layer.in_features) / 2 for layer in layers]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    x, y = torch.randn(10, 784), torch.randint(10, (10,))

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        for layer, projection in zip(layers, projections, strict=True):
            layer.weight.grad -= layer.weight.grad @ projection
        optimizer.step()

    timed("stock gpm", step, rounds=300, warmup_rounds=20)
