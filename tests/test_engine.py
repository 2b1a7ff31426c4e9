"""The fast engine equals the reference, and takes a short cut only where it is exact."""

import itertools
from dataclasses import dataclass, replace

import pytest
import torch
from support import learner_of, same, train, weights, write_omniglot
from torch import nn

import clbench
from clbench import Edit, ExtraLoss, Penalty, Strategy
from clbench.core.view import view_of

CLOSE = {"rtol": 1e-7, "atol": 1e-9}
PARTS = ["si", "ewc", "context", "split", "xdg"]
COMBINATIONS = ["finetune"] + [
    "+".join(parts) for size in range(1, 6) for parts in itertools.combinations(PARTS, size)
]


def assert_engines_agree(strategy, scenario="pdigits20", settings=(), visits=3, **where):
    settings = dict(settings) | ({"ewc.examples": 12} if "ewc" in strategy else {})
    fast = learner_of(strategy, scenario, settings, **where)
    plain = learner_of(strategy, scenario, settings, engine="reference", **where)
    plans, _ = train(fast, visits).plans, train(plain, visits)
    torch.testing.assert_close(weights(fast), weights(plain), **CLOSE)
    for name, own in fast.strategies.items():
        if hasattr(own, "importance"):
            assert any(part.any() for part in own.importance.values())
            torch.testing.assert_close(own.importance, plain.strategies[name].importance, **CLOSE)
    for task in fast.run.tasks[:2]:
        assert fast.scorer.score(task) == plain.scorer.score(task)
    assert fast.scorer.scores(fast.run.tasks[:3]) == plain.scorer.scores(plain.run.tasks[:3])
    return plans


@pytest.mark.parametrize("strategy", COMBINATIONS)
def test_every_combination_on_the_mlp(strategy):
    plans = assert_engines_agree(strategy, settings={"hidden": 400 if "xdg" in strategy else 80})
    assert all(plan.fused_update for plan in plans)
    assert {plan.compaction.used for plan in plans} == {"xdg" in strategy or "split" in strategy}


@pytest.mark.parametrize("optimizer", ["masse-adam", "sgd"])
def test_other_optimisers(optimizer):
    assert_engines_agree("xdg+si", settings={"optimizer": optimizer})


@pytest.mark.parametrize("strategy", ["xdg+online-ewc", "online-ewc+si", "agem+online-ewc"])
def test_implicit_penalties(strategy):
    settings = {"optimizer": "sgd", "learning_rate": 0.1, "online-ewc.strength": 10}
    fast, plain = (learner_of(strategy, settings=settings, engine=e) for e in ("auto", "reference"))
    train(fast, 3), train(plain, 3)
    torch.testing.assert_close(weights(fast), weights(plain), **CLOSE)


@pytest.mark.parametrize("strategy", ["xdg+si", "xdg+ewc", "xdg+context+si", "context+ewc"])
@pytest.mark.parametrize("scenario", ["cognitive20", "cognitive20-rl"])
def test_the_lstm(scenario, strategy):
    settings = {"steps": 4, "hidden": 15, "batch_size": 32}
    plans = assert_engines_agree(strategy, scenario, settings, visits=2)
    assert plans[-1].compaction.used == ("xdg" in strategy)


@pytest.mark.parametrize("strategy", ["xdg+si", "xdg+context+ewc", "progressive"])
def test_the_convolutional_network(strategy, tmp_path):
    settings = {"steps": 3, "channels": 20, "batch_size": 6}
    plans = assert_engines_agree(
        strategy, "omniglot50", settings, data_dir=write_omniglot(tmp_path)
    )
    assert plans[-1].compaction.used == ("xdg" in strategy)


def test_the_compact_lstm_equals_a_gated_cell_stepped_by_hand():
    learner = learner_of("xdg+context", "cognitive20", {"hidden": 20})
    model, task = learner.run.model, learner.run.tasks[8]
    x = task.sample(5, torch.manual_seed(0), None).x.double()
    network, gate = model.network, model.modulators["xdg"].gates(8)["cells"]
    cue, h, c, by_hand = (
        4 * model.modulators["context"].rows["cells"][8],
        *torch.zeros(2, 5, 20).double(),
        [],
    )
    for inputs in (x @ network.encoder).unbind(1):
        summed = inputs @ network.input_weight.T + h @ network.recurrent_weight.T
        i, f, g, o = (summed + network.bias + cue).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = gate * o.sigmoid() * c.tanh()
        by_hand.append(network.readouts["output"](h))
    expected, view = torch.stack(by_hand, 1), learner.run.view(task)
    assert view.model.network.recurrent_weight.shape == (16, 4)
    torch.testing.assert_close(view.model(x, 8), expected, **CLOSE)
    gradients = torch.autograd.grad(view.model(x, 8).square().sum(), list(view.model.parameters()))
    full = view.expand(dict(zip(weights(learner), gradients, strict=True)))
    expected = torch.autograd.grad(expected.square().sum(), list(model.parameters()))
    torch.testing.assert_close(tuple(full.values()), expected, **CLOSE)


class AnchoredAtZero(Strategy):
    def terms(self, run, phase):
        ones = {name: torch.ones_like(p) for name, p in run.model.stabilised().items()}
        yield Penalty(ones, 0.1, {name: 0 * one for name, one in ones.items()})


class WeightDecay(Strategy):
    def terms(self, run, phase):
        yield ExtraLoss(lambda step: sum(p.square().sum() for p in step.model.parameters()))


class Shrinks(Strategy):
    def terms(self, run, phase):
        yield Edit(after=lambda step: [p.mul_(0.99) for p in step.model.parameters()])


@dataclass(frozen=True)
class NormalisedSGD(clbench.Optimizer):
    def change(self, parameter, gradient, moments, t):
        return -self.learning_rate * (gradient + parameter) / (gradient + parameter).norm()


class Normalised(Strategy):
    def phases(self, run, task):
        yield replace(run.scenario.phase(task), optimizer=NormalisedSGD(0.01))


class WithLayerNorm(Strategy):
    def network(self, run):
        network = run.build_network()
        network.dropout = nn.LayerNorm(80, elementwise_affine=False)
        return network


class WithUnlistedParameter(Strategy):
    def network(self, run):
        network = run.build_network()
        network.dropout = nn.PReLU(80)
        return network


@pytest.mark.parametrize(
    ("extra", "settings", "reason"),
    [
        (AnchoredAtZero, {}, "anchored elsewhere"),
        (WeightDecay, {}, "own code"),
        (Shrinks, {}, "own code"),
        (Normalised, {}, "isn't element-wise"),
        (WithLayerNorm, {}, "normalises"),
        (WithUnlistedParameter, {}, "doesn't list network.dropout.weight"),
        ("hat", {}, "learned"),
        ("finetune", {"reset_optimizer": False}, "carried"),
    ],
)
def test_compaction_is_off_where_it_would_be_wrong(extra, settings, reason):
    choice = assert_engines_agree(["xdg", "si", extra], settings=settings)[-1].compaction
    assert not choice.used
    assert reason in choice.reason


def test_the_order_of_a_combination_changes_nothing(run):
    learners = [learner_of("+".join(parts)) for parts in (PARTS, PARTS[::-1])]
    for learner in learners:
        train(learner, 2)
    assert same(*map(weights, learners))
    assert run("xdg+si").folder == run("si+xdg").folder


def test_the_result_says_what_the_engine_picked(run):
    (fast,) = run("xdg+si", out="fast").record["engine"]
    (plain,) = run("xdg+si", out="plain", engine="reference").record["engine"]
    unused = [name for name, choice in fast["choices"].items() if not choice["used"]]
    assert unused == ["triton", "stacking"]
    assert not any(choice["used"] for choice in plain["choices"].values())


def test_a_batch_of_mixed_tasks_gets_each_example_its_own_gate_and_head(tmp_path):
    data = {"data_dir": write_omniglot(tmp_path)}
    for strategy in ("xdg+context", "independent", "finetune"):
        model = learner_of(strategy, "omniglot50", {"channels": 10}, **data).run.model
        x, tasks = torch.rand(6, 1, 28, 28), torch.tensor([2, 0, 1, 1, 0, 2])
        for row, mixed in enumerate(model(x, tasks)):
            alone = model(x[row, None], int(tasks[row]))[0]
            torch.testing.assert_close(mixed[: len(alone)], alone)
            assert (mixed[len(alone) :] < -1e8).all()


def test_a_sub_network_is_refilled_only_if_it_is_static():
    model = learner_of("xdg").run.model
    first = view_of(model, 0, compact=True)
    assert view_of(model, 1, compact=True, spare=first).model is first.model
    model.network.static = False
    assert view_of(model, 2, compact=True, spare=first).model is not first.model
