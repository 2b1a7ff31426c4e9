"""The scenarios' defaults are the protocols behind the published numbers."""

import pytest
import torch
from support import learner_of, train, weights, write_omniglot

from clbench import Refused
from clbench.config.spec import Resolver


def still_zero(learner):
    train(learner, 2)
    return [name for name, p in learner.run.model.named_parameters() if not p.any()]


@pytest.mark.parametrize("strategy", ["xdg+si", "ewc", "hat", "progress-compress", "progressive"])
def test_output_biases_stay_at_zero_unless_they_are_trained(strategy):
    def zero_biases(trained):
        learner = learner_of(strategy, settings={"output_bias": trained, "n_tasks": 2})
        return still_zero(learner)

    fixed = zero_biases(False)
    assert fixed
    assert all(name.endswith("layers.output.bias") for name in fixed)
    assert zero_biases(True) == []


@pytest.mark.parametrize(
    ("scenario", "strategy", "trained"),
    [
        ("pmnist100", "xdg", False),
        ("pmnist500", "xdg+si", False),
        ("imagenet32-split", "xdg+si", False),
        ("pmnist100", "hat", True),
        ("pmnist5-small", "finetune", True),
        ("pdigits20", "xdg", True),
    ],
)
def test_only_the_code_of_masse_et_al_fixes_the_output_biases(scenario, strategy, trained):
    assert Resolver(scenario, strategy).resolve({}).scenario.output_bias is trained


def test_independent_gates_leave_a_binomial_number_of_units():
    def live_units(draw):
        learner = learner_of("xdg", settings={"n_tasks": 400, "hidden": 100, "xdg.draw": draw})
        gates = learner.run.model.modulators["xdg"].gates(torch.arange(400))
        return torch.cat(list(gates.values())).sum(1).double()

    assert live_units("exact").unique().tolist() == [20]
    counts = live_units("independent")
    assert (counts.mean(), counts.std()) == pytest.approx((20, 4), abs=0.5)


def test_a_draw_that_leaves_a_task_no_units_is_refused():
    with pytest.raises(Refused, match="leaves none of hidden1's 5 units"):
        learner_of("xdg", settings={"n_tasks": 50, "hidden": 5, "xdg.draw": "independent"})


def test_omniglots_distortion_and_heads_can_be_scaled(tmp_path):
    data = write_omniglot(tmp_path, 2, 2)

    def built(**settings):
        run = learner_of("finetune", "omniglot50", settings | {"copies": 1}, data_dir=data).run
        examples = run.tasks[0].train
        drawings, copies = run.tasks[0].transform(examples.x[examples.rows]).chunk(2)
        return (drawings - copies).abs().mean(), run.model.network.output.weight

    (none, zero), (usual, heads), (more, half) = (
        built(distortion=0, head_scale=0),
        built(),
        built(distortion=2, head_scale=0.5),
    )
    assert none == 0 < usual < more
    assert not zero.any()
    assert torch.equal(half, heads / 2)


@pytest.mark.parametrize("reset", [True, False])
def test_the_active_column_keeps_its_weights_and_renews_its_adapters(reset):
    settings = {"progress-compress.examples": 8, "progress-compress.reset_adapters": reset}
    learner = learner_of("progress-compress", settings=settings)
    train(learner, 1)
    before = weights(learner)
    next(learner.strategies["progress-compress"].phases(learner.run, learner.run.tasks[1]))
    changed = [name for name, now in weights(learner).items() if not torch.equal(now, before[name])]
    assert changed == (learner.run.model.names_in("network.active.adapters") if reset else [])
