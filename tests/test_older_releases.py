"""What users stored with earlier releases opens whole. `stored/make.py` made these runs."""

import importlib
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import clbench
from clbench.runs.execution import Execution
from clbench.runs.learner import Watcher
from clbench.runs.restore import restore, spec_of

STORED = Path(__file__).parent / "stored"
RUNS = sorted(path.parent.name for path in STORED.glob("0.4.1/*/run.json"))


@pytest.fixture(autouse=True)
def copied(isolated, monkeypatch):
    shutil.copytree(STORED / "0.4.1", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(STORED)
    importlib.import_module("older_plugin")


@pytest.mark.parametrize("name", RUNS)
def test_a_kept_model_gives_the_same_logits(name):
    if "Naive" in name:
        pytest.importorskip("avalanche")
    model, probes = clbench.load_model(name), load_file("logits.safetensors")
    for task in 0, 1:
        torch.testing.assert_close(model(probes[f"{name} inputs"], task), probes[f"{name} {task}"])


@pytest.mark.parametrize("name", [name for name in RUNS if "Naive" not in name])
def test_a_stopped_run_continues(name):
    result = clbench.load(name)
    restore(result, Execution.choose(device="cpu"), spec_of(result)).learner.learn(Watcher())
