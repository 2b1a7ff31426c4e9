"""Code that plugin authors naturally write gives the reference's result, or a clear refusal."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pytest
import torch
from support import TINY, learner_of, train
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import TensorDataset

import clbench
from clbench import ClbenchError, Edit, Strategy
from clbench.runs.snapshot import revive, take
from clbench.tools.check import examine

if TYPE_CHECKING:
    from torch import Tensor


class Flattens(Strategy):
    def terms(self, run, phase):
        def shrink(step):
            parameters = list(step.model.parameters())
            vector_to_parameters(0.99 * parameters_to_vector(parameters), parameters)

        yield Edit(
            gradients=lambda step: [g.view(-1) for g in step.gradients.values()], after=shrink
        )


class Freezes(Strategy):
    def consolidate(self, run, phase, trace):
        run.model.network.layers["hidden1"].requires_grad_(False)
        run.model.eval()


class MovesItsNetwork(Strategy):
    def network(self, run):
        return run.build_network().to(run.device)


class Offsets(clbench.Modulator):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.randn(3, 80))

    def inputs(self, task):
        return {"hidden1": self.rows[task]}


class AddsOffsets(Strategy):
    def setup(self, run):
        run.model.attach("offsets", Offsets())


@dataclass
class MakesTensors(Strategy):
    weight: float = 0.1
    memory: dict[str, Tensor] = clbench.state(dict)

    def terms(self, run, phase):
        yield clbench.ExtraLoss(lambda step: self.weight * (step.outputs @ torch.eye(3)).mean())


@pytest.mark.parametrize("plugin", [Flattens, Freezes, MovesItsNetwork, AddsOffsets, MakesTensors])
def test_it_keeps_the_contract(plugin):
    clbench.check(plugin)


def test_a_forgotten_eval_leaves_dropout_on():
    learner = learner_of(Freezes)
    train(learner, 1)
    assert learner.run.model.network.dropout.training


def test_classes_from_one_factory_are_different_runs(run):
    def make(scale):
        class Scaled(Strategy):
            def consolidate(self, run, phase, trace):
                next(run.model.parameters()).data *= scale

        return Scaled

    assert run(make(1)).folder == run(make(1)).folder != run(make(0)).folder


def test_arguments_outside_dataclass_fields_are_refused(run):
    class Plain(Strategy):
        def __init__(self, c=0):
            self.c = c

    with pytest.raises(ClbenchError, match="dataclass fields"):
        run(Plain(5))


class StopsEarly(Strategy):
    def phases(self, run, task):
        yield replace(run.scenario.phase(task), until=lambda step: step.index == 2)


def test_a_curve_ends_where_its_phase_does(run):
    assert run(StopsEarly, settings={"curve_every": 10}).record["curves"][0]["steps"] == [0, 3]


class Raises(Strategy):
    def terms(self, run, phase):
        raise KeyError("oops")


def test_an_error_in_the_first_task_fails_only_its_run(cli):
    ended = cli(f"run {TINY} --strategy test_third_party:Raises --strategy finetune")
    assert (ended.code, 'raise KeyError("oops")' in ended.err) == (1, True)
    assert [result.status for result in clbench.load("results")] == ["failed", "finished"]


class PeeksWhileBuilding(Strategy):
    def network(self, run):
        self.stolen = run.tasks[-1].scored.x, run.tasks[-1].train.x
        return run.build_network()


def test_check_sees_reads_in_the_network_hook():
    broken = [found.rule for found in examine(PeeksWhileBuilding) if found.problem]
    assert broken == ["reads no test data", "reads no future task"]


def test_state_follows_a_run_to_another_device():
    run = learner_of("finetune").run
    saved = take({"importance": torch.ones(2)}, run)
    run.streams = replace(run.streams, device=torch.device("meta"))
    assert revive(saved, {}, run)["importance"].is_meta


def test_tokens_reach_a_users_module_as_given_and_its_model_loads(run):
    x, y = torch.arange(40).repeat(3, 1).T % 8, torch.arange(40) % 4
    network = nn.Sequential(nn.Embedding(8, 5), nn.Flatten(), nn.Linear(15, 4))
    objects = {"data": (TensorDataset(x, y), TensorDataset(x, y)), "network": network}
    settings = {"n_tasks": 2, "setting": "class", "learning_rate": 0.05, "steps": 30}
    result = run("replay", "split", objects | settings, keep_model=True)
    with pytest.raises(ClbenchError, match="Give them again"):
        clbench.load_model(result)
    assert clbench.load_model(result, settings=objects)(x, 0).shape == (40, 4)
    assert result.metrics["average_accuracy"] == 1


def test_a_stored_setting_never_chooses_a_module_to_import(run):
    pytest.importorskip("gymnasium")
    result = run("si", "gym", {"steps": 1, "time_limit": 2}, keep_model=True)
    Path("planted.py").write_text("open('imported', 'w')")
    forged = {"protocol": [], "config": result.config | {"envs": "CartPole-v1, planted:X-v0"}}
    with pytest.raises(ClbenchError, match="Import planted first"):
        clbench.load_model(replace(result, record=result.record | forged))
