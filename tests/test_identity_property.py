"""Change one thing at a time: the identity changes when the result does, and only then."""

import importlib
import os
import random
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import clbench
from clbench.config.spec import Resolver
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.learner import Learner, Watcher

PLUGIN = '''"""{module_docstring}"""
import argparse, enum, functools, os
from dataclasses import dataclass
from pathlib import Path
import numpy as np
import torch
import clbench
import mine_helper
{comment}
CONSTANT = {constant}
TABLE = {{"used": {item}, "unused": {unused_item}}}
ARRAY = np.array([{array}])
ARGS = argparse.Namespace(used={argument}, unused={unused_argument})
ELSEWHERE = {unused_constant}
BESIDE = Path(__file__).parent / "beside.pt"

class Kind(enum.Enum):
    ONE = {member}

class Base:
    inherited = {inherited}

def scaled(by):
    return lambda x, default={default}: x + by + default

CLOSURE = scaled({closure})
PARTIAL = functools.partial(max, {partial})

@functools.cache
def cached():
    return {cached}

def unused():
    return {unused_function}

@dataclass
class Mine(Base, clbench.Strategy):
    """{docstring}"""
    setting: float = clbench.option(0.0, "{help}")
    weights: Path = Path("named.pt")
    {neutral_field}
    attribute = {attribute}

    @property
    def derived(self):
        return {derived}

    @torch.no_grad()
    def consolidate(self, run{annotation}, phase, trace):
        """{method_docstring}"""
        from mine_late import late{comment}
        shift = [{layout}CONSTANT, TABLE["used"], ARRAY[0], ARGS.used, Kind.ONE.value, CLOSURE(0),
            PARTIAL(0), cached(), self.setting, self.attribute, self.inherited, self.derived,
            mine_helper.helper(), mine_helper.SET_LATER, late(), torch.load(self.weights),
            torch.load(BESIDE), float(os.environ["MINE_SHIFT"]), {literal}]
        run.model.network[-1].bias {operator} sum(shift) + 1
'''
NUMBERS = [
    *("constant", "item", "array", "argument", "member", "inherited", "default", "closure"),
    *("partial", "cached", "attribute", "derived", "literal", "helper", "late", "set_later"),
    *("named", "beside", "environment", "setting"),
    *("frozen", "slope", "weight", "tensor_attribute", "transient", "hook", "activation"),
]
HARMLESS = {
    **dict.fromkeys(["module_docstring", "docstring", "method_docstring", "help"], ("A.", "B.")),
    **dict.fromkeys(["unused_item", "unused_argument", "unused_constant"], (0, 1)),
    "unused_function": (0, 1),
    "comment": ("", "  # A comment."),
    "layout": ("", "\n\n"),
    "annotation": ("", ": clbench.Run"),
    "neutral_field": ("", "later: int = clbench.option(3, 'New.', neutral=3)"),
    "folder": ("here", "moved"),
}
CHOICES = HARMLESS | dict.fromkeys(NUMBERS, (0, 1)) | {"operator": ("+=", "-=")}


class Scaled(nn.Module):
    def __init__(self, state):
        super().__init__()
        self.factor = torch.tensor(1.0 + state["tensor_attribute"])
        self.register_buffer("offset", torch.tensor(state["transient"] / 2), persistent=False)
        self.activation = (torch.tanh, torch.sigmoid)[state["activation"]]

    def forward(self, x):
        return self.activation(x) * self.factor + self.offset


def network_of(state):
    torch.manual_seed(0)
    layers = nn.Linear(4, 5), nn.LeakyReLU(state["slope"] / 2), Scaled(state), nn.Linear(5, 4)
    layers[0].weight.data[0, 0] += state["weight"]
    layers[0].requires_grad_(not state["frozen"])
    if state["hook"]:
        layers[0].register_forward_hook(lambda module, inputs, outputs: 2 * outputs)
    return nn.Sequential(*layers)


def identity_and_result(state, monkeypatch):
    (folder := Path(state["folder"]).absolute()).mkdir(exist_ok=True)
    (folder / "mine.py").write_text(PLUGIN.format(**state))
    (folder / "mine_helper.py").write_text(f"SET_LATER = 0\ndef helper(): return {state['helper']}")
    (folder / "mine_late.py").write_text(f"def late(): return {state['late']}{state['comment']}")
    torch.save(state["named"], "named.pt")
    torch.save(state["beside"], folder / "beside.pt")
    monkeypatch.setitem(os.environ, "MINE_SHIFT", str(state["environment"]))
    monkeypatch.syspath_prepend(folder)
    for name in "mine", "mine_helper", "mine_late":
        monkeypatch.delitem(sys.modules, name, raising=False)
    importlib.import_module("mine_helper").SET_LATER = state["set_later"]
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    data = tuple(TensorDataset(x + shift, torch.arange(16) % 4) for shift in (0, 1))
    settings = {"data": data, "network": network_of(state), "n_tasks": 2, "setting": "class"}
    settings |= {"steps": 2, "batch_size": 4, "Mine.setting": state["setting"]}
    execution = Execution.choose(device="cpu", engine="reference")
    job = Job(Resolver("split", "mine:Mine").resolve(settings), execution)
    assert not job.sources.undigested
    learner = Learner(job.spec, job.curriculum, execution)
    learner.learn(Watcher())
    return job.hash, clbench.fingerprint(*learner.run.model.state_dict().values())


@pytest.mark.parametrize("seed", [0, 1])
def test_the_identity_changes_exactly_when_the_result_does(seed, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    generator = random.Random(seed)
    state = {name: generator.choice(values) for name, values in CHOICES.items()} | {"frozen": 0}
    before = identity_and_result(state, monkeypatch)
    for name in generator.sample(sorted(CHOICES), len(CHOICES)):
        (state[name],) = set(CHOICES[name]) - {state[name]}
        after = identity_and_result(state, monkeypatch)
        assert (after[1] == before[1]) == (name in HARMLESS), f"the result, on changing {name}"
        assert (after[0] == before[0]) == (name in HARMLESS), f"the identity, on changing {name}"
        before = after
