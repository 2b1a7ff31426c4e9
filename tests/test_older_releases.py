"""What users stored with earlier releases opens whole. `stored/make.py` made these runs."""

import importlib
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import clbench
from clbench.config.stored import completed
from clbench.core.numerics import NUMERICS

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


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_continues_and_its_record_says_so(cli, name):
    if "Naive" in name:
        pytest.importorskip("avalanche")
    before = clbench.load(name)
    rows = before.matrix.to_numpy()
    ended = cli(f"run --resume {name} --tasks 3 --device cpu")
    assert ended.code == 0, ended.err
    after = clbench.load(name)
    if not before.record["resumable"]:  # It starts again beside the old one, which stays.
        assert after.record == before.record
        assert [run.visits for run in clbench.load_all(".") if run.numerics > 1] == [3]
        return
    assert "resuming after task 2" in ended.err
    assert (after.visits, after.numerics) == (3, NUMERICS)
    assert after.config == completed(before).config
    assert after.record["resumed"] == [
        {"after_task": 2, "numerics": 1, "sources": before.record["sources"]}
    ]
    assert after.record["timing"]["steps"] < 2 * before.record["timing"]["steps"]
    assert (after.matrix.to_numpy()[[0, 1], [0, 1]] == rows[[0, 1], [0, 1]]).all()


def test_results_are_listed_reported_and_verified(cli):
    listed = cli("runs . --outdated").out
    assert all(name in listed for name in RUNS)
    assert "progress-compress" in cli("report .").out
    verified = cli(f"verify --from {STORED / 'published'}")
    assert (verified.code, "reproduce" in verified.out) == (0, True), verified.out + verified.err


def test_another_runs_checkpoint_is_refused(cli):
    (mine,), (other,) = (Path().glob(f"pdigits20_{name}_seed*") for name in ("ewc", "xdg"))
    shutil.copy(other / "checkpoint.safetensors", mine)
    assert "belongs to another run" in cli(f"run --resume {mine} --device cpu").err
