"""A step is the same eager, replayed, in a graph and in a stack, and the same as the reference."""

from dataclasses import dataclass, replace

import pytest
import torch
from made_up import coloured_squares
from simulated_gpu import simulated_gpu
from support import (
    CLOSE,
    ON_A_TRANSFORMER,
    learner_of,
    same,
    train,
    train_together,
    write_omniglot,
)
from torch import nn

import clbench
from clbench import Edit, ExtraLoss, Strategy
from clbench.config import plugins
from clbench.config.spec import Resolver
from clbench.engine.plan import Choice
from clbench.runs.evaluator import Evaluator
from clbench.tools.check.probes import ProbeOnTransformer, ProbeScenario
from clbench_scenarios.cognitive import trials
from clbench_strategies import closed_form

# Three steps are eager, eight fill a graph, and two are left over.
NETWORKS = {
    ProbeScenario: {"steps": 13, "batch_size": 16},
    ProbeOnTransformer: {"steps": 13, "batch_size": 16, "setting": "class"},
    "pdigits20": {"steps": 13, "hidden": 70, "dropout": 0.3, "input_dropout": 0.2},
    "omniglot50": {"steps": 13, "channels": 5, "batch_size": 2},
    "cognitive20": {"steps": 13, "hidden": 10, "batch_size": 2},
    "cognitive20-rl": {"steps": 13, "hidden": 10, "batch_size": 8},
    "split": {"steps": 13, "hidden": 70, "batch_size": 4, "setting": "class", "n_tasks": 2}
    | {"data": coloured_squares()},
}
# On the digits' whole numbers, signed constants often sum to zero, and rounding decides a ReLU.
ELSEWHERE = {"er-ace": "split", "icarl": "split", "supsup": ProbeScenario}
ELSEWHERE |= dict.fromkeys(ON_A_TRANSFORMER, ProbeOnTransformer)
RECIPE = {"epochs": 2, "steps": 500, "optimizer": "sgd", "learning_rate": 0.02, "momentum": 0.9}
RECIPE |= {"weight_decay": 0.01, "schedule": "cosine", "augment": "crop-flip"}
OWN = [name for name in plugins.names("strategy") if ":" not in name]
# `packnet` shares its steps between two phases, and `infer-task` is refused where ids are given.
NEEDS = {"packnet": {"steps": 26, "packnet.retraining": 0.5}, "infer-task": {"setting": "domain"}}
NEEDS |= {"ranpac": {"ranpac.width": 50}}
CASES = [(n, ELSEWHERE.get(n, "pdigits20"), NEEDS.get(n, {})) for n in OWN] + [
    ("gpm", "pdigits20", {"batch_size": 4, "heads": "per-task", "optimizer": "sgd"}),
    ("xdg+context+si", "pdigits20", {"reset_optimizer": False, "heads": "per-task"}),
    ("xdg+replay+si", "pdigits20", {"heads": "per-task", "optimizer": "rmsprop"}),
    ("hat+online-ewc", "pdigits20", {"heads": "per-task"}),
    ("joint", "pdigits20", {"heads": "per-task"}),
    ("xdg+derpp+si", "pdigits20", {"heads": "per-task", "derpp.buffer": 40}),
    ("derpp+ewc", "split", RECIPE | {"derpp.buffer": 20, "unseen": "masked"}),
    ("icarl+si", "split", RECIPE | {"icarl.buffer": 12}),
    ("der", "omniglot50", {"der.buffer": 20}),
    ("xdg+si", "omniglot50", {}),
    ("replay", "omniglot50", {}),
    ("hat", "omniglot50", {}),
    ("progress-compress", "omniglot50", {}),
    ("xdg+context+si", "cognitive20", {}),
    ("xdg+si", "cognitive20-rl", {}),
]


def assert_every_path_agrees(make, device="cpu", visits=2):
    """`make` takes the options of `learner_of`."""
    eager, reference = make(device=device), make(device=device, engine="reference")
    eager.engine.setbacks["capture"] = Choice(False, "it is the eager run")
    replayed, graphed = make(device=device), make(device=device)
    stack = [make(device=device, stacked=True, seed=seed) for seed in (1, 0)]
    hardware = simulated_gpu() if device == "cpu" else graphed.engine.hardware
    for learner in (graphed, *stack):
        learner.engine.hardware = hardware
    for learner in (eager, reference, replayed, graphed):
        train(learner, visits)
    plans = train_together(stack, visits).plans
    assert all(plan.capture and plan.stacking for plan in plans)
    assert not any(learner.engine.setbacks for learner in (replayed, graphed, *stack))
    assert device != "cpu" or same(replayed.run.model.state_dict(), eager.run.model.state_dict())
    for learner in (replayed, graphed, stack[1]):
        states = (own.run.model.state_dict() for own in (learner, reference))
        torch.testing.assert_close(*states, **CLOSE)
    return graphed, stack[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("strategy", "scenario", "settings"), CASES)
def test_every_built_in_method(strategy, scenario, settings, device, tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "STEP_MS", 200)
    monkeypatch.setattr(closed_form, "BATCH_SIZE", 100)
    resolver = Resolver(scenario, strategy)
    few = {key: 4 for key in resolver.keys if key.endswith(".examples")}
    where = {"data_dir": write_omniglot(tmp_path, 2, 2)} if scenario == "omniglot50" else {}
    settings = NETWORKS[scenario] | settings | few

    def make(**how):
        return learner_of(strategy, scenario, settings, **where, **how)

    graphed, stacked = assert_every_path_agrees(make, device)
    assert [capture.runs for capture in graphed.engine.captures][-1:] == [1]
    if scenario != "omniglot50":  # There, each seed has another alphabet, and so another head.
        assert stacked.engine.captures[-1].runs == 2


class Normalised(Strategy):
    def network(self, run):
        layers = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 3, 3, bias=False), nn.BatchNorm2d(3)
        rest = (
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.LayerNorm(108),
            nn.Dropout(),
            nn.Linear(108, 10),
        )
        return nn.Sequential(nn.Flatten(), *layers, *rest)


@dataclass
class Remembers(Strategy):
    """A ring of past inputs that fills at every step, with noise and a moving average."""

    def setup(self, run):
        like = next(run.model.parameters())
        self.ring, self.mean = like.new_zeros(5, 64), like.new_zeros(10)

    def terms(self, run, phase):
        generator = run.generator("noise")

        def loss(step):
            noise = torch.randn(5, 64, generator=generator)
            return (step.predict(self.ring + noise) - self.mean).square().mean()

        def remember(step):
            self.ring[step.number[None] % 5] = step.batch.x[:1].flatten(1).to(self.ring)
            self.mean.lerp_(step.outputs.mean(0), 0.1)

        yield ExtraLoss(loss, static=True)
        yield Edit(after=remember, static=True)


class InEpochs(Strategy):
    def phases(self, run, task):
        task = replace(task, train=task.train.subset(torch.arange(16 * 12 + 5)))
        yield replace(
            run.scenario.phase(task),
            steps=30,
            shuffled=True,
            optimizer=clbench.SGD(0.05, momentum=0.9),
            weight_decay=0.01,
            schedule=lambda progress: 1 - progress / 2,
            augment=lambda x, generator: x + 0.1 * torch.rand(x.shape, generator=generator),
        )


class Signs(clbench.Modulator):
    static = True

    def __init__(self, shape):
        super().__init__()
        self.scores = nn.Parameter(torch.randn(4, *shape))

    def weight_factors(self, task):
        return {"network.layers.hidden2.weight": self.scores[task].tanh()}


class Masked(Strategy):
    def setup(self, run):
        run.model.attach("signs", Signs((70, 70)))

    def terms(self, run, phase):
        yield clbench.Mask({"network.layers.hidden1.weight": torch.rand(70, 64) < 0.5})


@pytest.mark.parametrize("strategy", [Normalised, Remembers, [InEpochs, "xdg+si"], Masked])
def test_a_users_code_and_modules(strategy):
    def make(**how):
        return learner_of(strategy, settings=NETWORKS["pdigits20"], **how)

    _, stacked = assert_every_path_agrees(make)
    assert stacked.engine.captures[-1].runs == 2


def test_one_graph_serves_all_tasks_of_one_shape():
    graphs, learner = [], learner_of("xdg+si", settings=NETWORKS["pdigits20"])
    usual = simulated_gpu()
    learner.engine.hardware = replace(usual, graph=lambda *a: graphs.append(a) or usual.graph(*a))
    train(learner, 4)
    assert len(graphs) == 2  # The first task has no penalty.


@pytest.mark.parametrize(
    ("weight", "reason"),
    [
        (lambda step: step.loss.value.item(), "reads a tensor's values into Python"),
        (lambda step: step.batch.y.tolist()[0], "with tolist"),
        (lambda step: step.outputs[step.batch.y == 3].sum(), "with index"),
        (lambda step: torch.tensor(0.5), "from Python's values"),
        (lambda step: step.index / 10, "reads step.index"),
    ],
)
def test_a_false_declaration_is_reported_once_and_changes_nothing(weight, reason, capsys):
    def result(static):
        class Weighted(Strategy):
            def terms(self, run, phase):
                yield ExtraLoss(lambda step: 0.01 * weight(step) * step.loss.value, static=static)

        settings = {"steps": 10, "hidden": 20, "n_tasks": 3}
        return clbench.run("pdigits20", Weighted, settings=settings, device="cpu", out=str(static))

    declared, undeclared = result(True), result(False)
    assert declared.matrix.equals(undeclared.matrix)
    assert " ".join(capsys.readouterr().err.split()).count(reason) == 1
    assert reason in declared.record["engine"][-1]["choices"]["capture"]["reason"]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("every", [2, 7])
def test_what_static_code_changes_is_checkpointed_within_a_task(run, monkeypatch, every):
    strategy, taken, deaths = [Remembers, InEpochs, "si"], [], [Killed]
    options = {"settings": {"checkpoint_every": every}, "tasks": 2, "keep_model": True}
    whole = run(strategy, out="whole", **options)

    def stepped(self, step):
        taken.append((self.run.visit, step.index))
        if taken[-1] >= (1, 20) and deaths:
            raise deaths.pop()

    monkeypatch.setattr(Evaluator, "stepped", stepped)
    with pytest.raises(Killed):
        run(strategy, **options)
    taken.clear()
    resumed = run(strategy, **options)
    assert min(taken) >= (1, 14)
    assert same(*(clbench.load_model(own).state_dict() for own in (resumed, whole)))
