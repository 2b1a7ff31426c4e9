"""A network that changes its structure as it learns resumes exactly, and its kept model loads."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from support import learner_of
from torch import nn

import clbench
from clbench import ClbenchError
from clbench.runs import checkpoint


class Branch(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.recurrent, self.norm = nn.LSTM(8, 3, batch_first=True), nn.BatchNorm1d(3)
        self.out, self.activation = nn.Linear(3, 10), activation
        self.register_buffer("noise", torch.randn(3), persistent=False)

    def forward(self, x):
        features = self.recurrent(x.view(-1, 8, 8))[0][:, -1] + self.noise
        return self.out(self.activation(self.norm(features)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(64, 6), nn.ReLU(), nn.Linear(6, 10))
        self.branches, self.scale, self.mask = nn.ModuleList(), 1.0, torch.ones(10)

    def forward(self, x):
        extra = sum(branch(x) for branch in self.branches) + getattr(self, "offset", 0)
        return self.scale * self.mask * self.body(x) + extra


def widen(net):
    net.body[1].weight.data = torch.cat([net.body[1].weight, torch.randn(2, 64) / 8])
    net.body[1].bias.data = torch.cat([net.body[1].bias, torch.zeros(2)])
    net.body[1].out_features += 2
    net.body[3] = nn.Linear(net.body[1].out_features, 10)


def tie(net):
    net.branches.append(nn.Sequential(nn.Flatten(), net.body[1], nn.Tanh(), nn.Linear(6, 10)))
    net.branches[-1][3].weight = net.body[3].weight


def set_attributes(net):
    net.scale, net.mask = net.scale / 2, torch.rand(10)
    net.offset = nn.Parameter(torch.randn(10))


def prune(net):
    if isinstance(net.body[2], nn.ReLU):
        del net.body[2]


CHANGES = {
    "new layers": lambda net: net.branches.append(Branch(nn.functional.gelu)),
    "widened": widen,
    "tied": tie,
    "attributes": set_attributes,
    "pruned": prune,
    "wrapped": lambda net: setattr(net, "body", nn.Sequential(net.body, nn.Linear(10, 10))),
    "unsavable": lambda net: net.branches.append(Branch(lambda x: x * 2)),
}


@dataclass
class Grows(clbench.Strategy):
    """Its teacher is a step behind the model, and its own optimiser follows the model."""

    change: str = "widened"

    def network(self, run):
        return Net()

    def setup(self, run):
        self.teacher, self.stepper = None, torch.optim.SGD(run.model.parameters(), 0.1)

    def phases(self, run, task):
        if run.visit:
            self.teacher = copy.deepcopy(run.model).eval()
            CHANGES[self.change](run.model.network)
            self.stepper = torch.optim.SGD([{"params": p} for p in run.model.parameters()], 0.1)
        yield run.scenario.phase(task)

    def consolidate(self, run, phase, trace):
        self.stepper.zero_grad()
        sum(parameter.square().sum() for parameter in run.model.parameters()).backward()
        self.stepper.step()


@pytest.mark.parametrize("change", sorted(CHANGES.keys() - {"unsavable"}))
def test_it_resumes_exactly_and_its_model_loads(run, change):
    settings = {"Grows.change": change, "steps": 3, "batch_size": 8}
    run(Grows, settings=settings, tasks=3)
    resumed, whole = (
        run(Grows, settings=settings, keep_model=True, out=out) for out in ("results/runs", "whole")
    )
    assert resumed.matrix.equals(whole.matrix)
    ours, theirs = (result.folder / "model-4.safetensors" for result in (resumed, whole))
    saved = [checkpoint.read(path, whole.record["hash"])[0] for path in (ours, theirs)]
    assert json.dumps(saved[0].tree) == json.dumps(saved[1].tree)
    torch.testing.assert_close(saved[0].tensors, saved[1].tensors, rtol=0, atol=0)
    model, task = clbench.load_model(whole), learner_of("finetune").run.tasks[3]
    assert task.score(lambda x: model(x, 3), None)["accuracy"] == whole.matrix.loc[4, "task_4"]


def test_a_class_that_a_function_defines_is_found_again(run):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Appends(clbench.Strategy):
        def network(self, run):
            return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))

        def consolidate(self, run, phase, trace):
            run.model.network.append(Doubled(10, 10))

    run(Appends, tasks=2)
    assert run(Appends).matrix.equals(run(Appends, out="whole").matrix)


def test_what_cannot_be_rebuilt_is_named(run):
    settings = {"Grows.change": "unsavable", "steps": 3}
    run(Grows, settings=settings, tasks=2)
    with pytest.raises(ClbenchError, match="a new Branch with an unsaved activation"):
        run(Grows, settings=settings)


@pytest.mark.parametrize("named", ["planted:Layer", "subprocess:Popen"])
def test_a_checkpoint_neither_imports_nor_calls_a_class(run, named):
    result = run(Grows, settings={"Grows.change": "wrapped", "steps": 1}, tasks=2)
    Path("planted.py").write_text("open('imported', 'w')")
    path, own = result.folder / checkpoint.NAME, result.record["hash"]
    saved, history = checkpoint.read(path, own)
    saved.tree[1]["network.body.1"]["class"] = named
    checkpoint.write(path, saved, history, own)
    with pytest.raises(ClbenchError, match="no such module class is imported"):
        clbench.resume(result, device="cpu")
    assert not Path("imported").exists()
