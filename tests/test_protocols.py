"""The scenarios' defaults are the protocols behind the published numbers."""

import pytest
import torch
from support import learner_of, train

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
