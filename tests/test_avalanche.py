"""The bridge to the real avalanche-lib, and where its EWC and SI differ from ours."""

import pytest
import torch
from support import TINY, Recorder, learner_of, train, weights
from torch.nn.functional import cross_entropy

import clbench
from clbench import Refused
from clbench.config import plugins

pytest.importorskip("avalanche")

BIAS = "network.layers.output.bias"


@pytest.mark.parametrize(
    "settings",
    [{}, {"heads": "per-task", "reset_optimizer": False}, {"optimizer": "masse-adam"}],
)
def test_naive_is_finetune(settings):
    ours, theirs = (learner_of(name, settings=settings) for name in ("finetune", "avalanche:Naive"))
    for learner in (ours, theirs):
        train(learner, 3)
    torch.testing.assert_close(weights(ours), weights(theirs))


def test_our_metrics_agree_with_avalanches(run):
    from avalanche.evaluation.metrics import BWT, Accuracy, ForwardTransfer

    result = run("avalanche:Naive", settings={"dropout": 0}, keep_model=True)
    assert result.matrix.equals(run("finetune", settings={"dropout": 0}).matrix)
    matrix, backward, forward = result.matrix.to_numpy(), BWT(), ForwardTransfer()
    for task in range(3):
        backward.update(task, matrix[task, task], initial=True)
        backward.update(task, matrix[-1, task])
        forward.update(task, result.record["untrained"][task + 1], initial=True)
        forward.update(task, matrix[task, task + 1])
    accuracy, model = Accuracy(), clbench.load_model(result)
    for experience in clbench.to_avalanche("pdigits20", settings={"n_tasks": 4}).test_stream:
        x, y, _ = next(iter(torch.utils.data.DataLoader(experience.dataset, 1000)))
        accuracy.update(model(x, 0), y)
    assert accuracy.result() == pytest.approx(result.metrics["average_accuracy"])
    assert sum(backward.result().values()) / 3 == pytest.approx(result.metrics["backward_transfer"])
    assert sum(forward.result().values()) / 3 == pytest.approx(result.metrics["forward_transfer"])


@pytest.mark.parametrize(
    "name", [n for n in plugins.names("strategy") if n.startswith("avalanche:")]
)
def test_each_strategy_keeps_to_the_budget_and_does_something(name):
    settings = {"steps": 40, "learning_rate": 0.02}
    ours, theirs = (learner_of(own, settings=settings) for own in ("finetune", name))
    for learner in (ours, theirs):
        learner.run.model.float()
        assert [learner.learn(Recorder()) for _ in range(3)] == [40] * 3
    assert theirs.scorer.score(theirs.run.tasks[2])["accuracy"] > 0.3
    difference = (weights(ours)[BIAS] - weights(theirs)[BIAS]).abs().max()
    assert (difference < 1e-5) == (name == "avalanche:Naive")


def test_arguments_go_through_set_and_the_impossible_is_refused(cli):
    assert (
        cli(f"run {TINY} --strategy avalanche:GEM --set GEM.patterns_per_exp=7 --tasks 2").code == 0
    )
    assert clbench.load("results")[0].config["GEM.patterns_per_exp"] == 7
    learner = learner_of("avalanche:GEM", settings={"avalanche:GEM.patterns_per_exp": 7})
    train(learner, 1)
    assert len(learner.strategies["avalanche:GEM"].session.strategy.plugins[0].memory_x[0]) == 7
    assert "Did you mean 'GEM'" in cli(f"run {TINY} --strategy avalanche:gem").err
    assert (
        "Unknown setting"
        in cli(f"run {TINY} --strategy avalanche:GEM --set GEM.train_epochs=9").err
    )
    for strategy, settings in [("avalanche:GEM+xdg", {}), ("avalanche:DER", {"heads": "per-task"})]:
        with pytest.raises(Refused):
            learner_of(strategy, settings=settings)


@pytest.mark.parametrize(("setting", "outputs"), [("class", 10), ("task", 2)])
def test_an_avalanche_benchmark_is_a_scenario(run, setting, outputs):
    from avalanche.benchmarks import nc_benchmark

    own = clbench.to_avalanche("pdigits20", settings={"n_tasks": 1})
    benchmark = nc_benchmark(
        own.train_stream[0].dataset, own.test_stream[0].dataset, 5, False, seed=0
    )
    settings = {
        "benchmark": benchmark,
        "setting": setting,
        "steps": 200,
        "hidden": 50,
        "batch_size": 32,
    }
    result = run("replay", "avalanche", settings)
    assert result.matrix.shape == (5, 5)
    assert result.metrics["average_accuracy"] > 0.7
    assert learner_of("si", "avalanche", settings).run.model(torch.zeros(1, 64), 3).shape == (
        1,
        outputs,
    )


def test_an_exported_scenario_trains_in_avalanche():
    from avalanche.models import MTSimpleMLP
    from avalanche.training import Naive

    benchmark = clbench.to_avalanche("pdigits20", settings={"n_tasks": 2, "heads": "per-task"})
    model = MTSimpleMLP(input_size=64, hidden_size=50)
    strategy = Naive(
        model=model, optimizer=torch.optim.Adam(model.parameters(), 0.01), train_mb_size=32
    )
    for experience in benchmark.train_stream:
        strategy.train(experience)
    assert (
        strategy.eval(benchmark.test_stream[1])[
            "Top1_Acc_Exp/eval_phase/test_stream/Task001/Exp001"
        ]
        > 0.6
    )


def plugin_of(learner):
    (strategy,) = learner.strategies.values()
    return strategy.session.strategy.plugins[0]


def test_avalanches_ewc_squares_the_mean_gradient_of_a_batch():
    learner = learner_of("avalanche:EWC")
    train(learner, 1)
    model, task = learner.run.model, learner.run.tasks[0]
    gradients = [
        torch.autograd.grad(cross_entropy(model(batch.x, 0), batch.y), model.get_parameter(BIAS))[0]
        for batch in task.batches(task.train, 16)
    ]
    theirs = plugin_of(learner).importances[0][f"model.{BIAS}"].data
    torch.testing.assert_close(
        theirs.double(), torch.stack(gradients).square().mean(0), rtol=1e-5, atol=0
    )
    assert clbench.fisher(learner.run, task, examples=2000)[BIAS].sum() > 8 * theirs.sum()


def test_avalanches_si_integrates_the_penalty_and_caps_importance():
    learner = learner_of(
        "avalanche:SynapticIntelligence", settings={"SynapticIntelligence.si_lambda": 1000}
    )
    model, name = learner.run.model.float(), f"model.{BIAS}"
    train(learner, 1)
    plugin, bias, seen = plugin_of(learner), model.get_parameter(BIAS), []
    assert plugin.ewc_data[1][name].data.max() == pytest.approx(0.001)
    strategy = learner.strategies["avalanche:SynapticIntelligence"].session.strategy

    def record(strategy, **_):
        own = cross_entropy(model(strategy.mb_x, 1), strategy.mb_y)
        seen.append((bias.detach().clone(), bias.grad.clone(), torch.autograd.grad(own, bias)[0]))

    strategy.plugins[-1].before_update = record
    train(learner, 1)
    path, total, own = map(torch.stack, zip(*seen, strict=True))
    changes, integral = (
        path.diff(dim=0, append=bias.detach()[None]),
        plugin.syn_data["trajectory"][name].data,
    )
    torch.testing.assert_close(integral, (total * changes).sum(0), rtol=1e-4, atol=1e-9)
    assert not torch.allclose(integral, (own * changes).sum(0), rtol=0.01, atol=0)


def test_on_a_cpu_avalanches_si_learns_no_importance_without_the_bridge():
    learner = learner_of("avalanche:SynapticIntelligence")
    learner.run.model.float()
    del learner.strategies["avalanche:SynapticIntelligence"].session.strategy.plugins[1]
    train(learner, 2)
    assert not any(importance.data.any() for importance in plugin_of(learner).ewc_data[1].values())
