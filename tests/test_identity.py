"""When two runs are the same."""

import importlib
import linecache
import logging
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TINY
from torch import nn

import clbench
from clbench.config import plugins
from clbench.config.identity.digest import Digest
from clbench.config.spec import Resolver
from clbench.config.stored import completed
from clbench.runs import place


@dataclass
class Later(clbench.Strategy):
    biases: str = clbench.option("trained", "", neutral="trained")
    sizes: tuple[int, ...] = clbench.option((1, 2), "", neutral=[1, 2])


@dataclass
class OtherDefault(Later):
    biases: str = "fixed"


@dataclass
class OtherHelp(Later):
    biases: str = clbench.option("fixed", "Other words.")


def test_a_setting_at_its_neutral_value_is_left_out_of_the_identity():
    def identifying(plugin, **given):
        given = {f"{plugin.__name__}.{key}": value for key, value in given.items()}
        found = Resolver("pdigits20", plugin).resolve(given).identifying()
        return {key.partition(".")[2]: value for key, value in found.items() if "." in key}

    assert identifying(Later) == {}
    assert identifying(Later, sizes=[3]) == {"sizes": [3]}
    for plugin in OtherDefault, OtherHelp:
        assert identifying(plugin) == {"biases": "fixed"}
        assert identifying(plugin, biases="trained") == {}


def test_a_stored_run_that_lacks_a_setting_had_its_neutral_value(run):
    result = run(OtherDefault, tasks=1)
    del result.record["config"]["OtherDefault.biases"]
    result.record["protocol"].remove("OtherDefault.biases")
    assert completed(result).config["OtherDefault.biases"] == "trained"
    assert "OtherDefault.biases" in completed(result).record["protocol"]


@pytest.fixture
def write(monkeypatch):
    """Write a module and import it anew."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(Path.cwd())

    def call(name, text):
        Path(f"{name}.py").write_text(text)
        monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        linecache.clearcache()
        return importlib.import_module(name)

    return call


METHOD = """
from dataclasses import dataclass
import clbench

@dataclass
class Mine(clbench.Strategy):
    {field}
    def consolidate(self, run, phase, trace):
        bias = run.model.network.layers["output"].bias.data
        {body}
"""
PLAIN = "bias *= 0.5"


def sources_of(write, body, neutral=None, **given):
    field = f"k: object = clbench.option({neutral}, '', neutral={neutral})" if neutral else ""
    plugin = write("later", METHOD.format(field=field, body=body)).Mine
    return Resolver("pdigits20", plugin).resolve({f"Mine.{k}": given[k] for k in given}).sources()


@pytest.mark.parametrize(
    ("neutral", "body"),
    [
        ("0.5", "bias *= self.k"),
        ("1.0", "bias *= 0.5 * self.k"),
        ("0", "bias *= self.k + 0.5"),
        ("False", f"{PLAIN}\n        if self.k: bias.zero_()"),
        ("None", f"if self.k is not None and run.visit: bias.zero_()\n        else: {PLAIN}"),
        ("'half'", "bias *= 0.5 if self.k in ('half', 'same') else 2"),
    ],
)
def test_code_that_uses_a_new_setting_is_the_same_at_its_neutral_value(write, neutral, body):
    before = sources_of(write, PLAIN)
    assert sources_of(write, body, neutral) == before
    in_use = sources_of(write, body, neutral, k=7)
    assert in_use.code == before.code
    assert in_use.of_settings != before.of_settings


def test_an_edit_behind_a_setting_counts_only_where_it_is_used(write):
    one, other = (f"if self.k: bias *= {factor}" for factor in (2, 3))
    assert sources_of(write, one, "0") == sources_of(write, other, "0")
    assert sources_of(write, one, "0", k=1) != sources_of(write, other, "0", k=1)


def test_a_setting_that_the_code_changes_is_no_constant(write):
    one, other = (f"bias *= {factor}; self.k /= 2" for factor in ("self.k", 0.5))
    assert sources_of(write, one, "0.5") != sources_of(write, other, "0.5")


def test_an_edit_after_the_import_leaves_the_running_codes_identity(write):
    def function(factor, *, edited):
        module = write("edited", f"def scale(x): return x * {factor}")
        Path("edited.py").write_text(edited)
        return Digest(module.scale).text

    two, three = (function(n, edited=f"def scale(x): return x * {n}") for n in (2, 3))
    assert function(2, edited="# A comment.\ndef scale(x): return x * 2") == two
    assert function(4, edited="def scale(x): return x * 3") != three


CACHE = {}


class FillsACache(clbench.Strategy):
    log, lock = logging.getLogger("mine"), threading.Lock()

    def consolidate(self, run, phase, trace):
        CACHE[run.streams.seed, run.visit] = phase.task.name


def test_what_a_plugin_caches_as_it_runs_changes_nothing(cli):
    line = f"run {TINY} --strategy test_identity:FillsACache --seeds 2 --jobs 1 --stack 2"
    assert cli(line).code == 0
    assert "starting" not in cli(line).err
    one, other = clbench.load("results")
    assert CACHE
    assert one.record["sources"] == other.record["sources"]


FACTORS = (0.5 for _ in iter(int, 1))


class Opaque(clbench.Strategy):
    def consolidate(self, run, phase, trace):
        next(run.model.parameters()).data *= next(FACTORS)


def test_what_cannot_be_digested_is_never_reused_but_resumes_on_request(cli):
    line = f"run {TINY} --strategy test_identity:Opaque --tasks 2"
    assert "FACTORS (a generator) can't be digested" in cli(line).err
    (first,) = clbench.load("results")
    assert f"--resume {first.folder} --import test_identity" in cli(line).err
    assert "resuming after task 2" in cli(f"run --resume {first.folder}").err
    assert sorted(run.visits for run in clbench.load("results")) == [2, 4]


def test_every_built_in_plugin_can_be_digested():
    pairs = [(name, "finetune") for name in plugins.names("scenario")]
    pairs += [("pdigits20", name) for name in plugins.names("strategy") if ":" not in name]
    assert [pair for pair in pairs if Resolver(*pair).resolve({}).sources().undigested] == []


def test_equal_modules_have_one_digest():
    def digest():
        torch.manual_seed(0)
        layers = nn.LazyLinear(3), nn.LSTM(3, 3), nn.TransformerEncoderLayer(4, 2, 8)
        network = nn.Sequential(*layers, nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
        network.register_forward_hook(print)
        found = Digest(network)
        assert not found.undigested
        return found.text

    assert digest() == digest()


def test_the_state_of_a_librarys_object_counts():
    one, same, other = (Digest(np.random.default_rng(seed)) for seed in (0, 0, 1))
    assert not one.undigested
    assert one.text == same.text != other.text


def test_a_factory_that_a_setting_names_is_part_of_the_identity(write):
    def sources(text):
        write("nets", f"from torch import nn\ndef small(outputs): return {text}")
        return Resolver("split", "finetune").resolve({"network": "nets:small"}).sources()

    first = sources("nn.LazyLinear(outputs)")
    assert sources("nn.LazyLinear(outputs)  # A comment.") == first
    assert sources("nn.LazyLinear(outputs, bias=False)") != first


def test_other_numerics_make_another_run(run, monkeypatch):
    first = run("finetune", tasks=1)
    monkeypatch.setattr(place, "NUMERICS", first.numerics + 1)
    assert run("finetune", tasks=1).folder != first.folder


def test_a_plugins_commit_is_recorded(run, write):
    def git(line):
        options = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        return subprocess.check_output(["git", *options, *line.split()], text=True).strip()

    text = METHOD.format(field="", body=PLAIN)
    assert "commits" not in run(write("kept", text).Mine, tasks=1, out="before").record
    for line in "init -q", "add kept.py", "commit -qm Add":
        git(line)
    for modified in False, True:
        plugin = write("kept", text + "# A comment." * modified).Mine
        record = run(plugin, tasks=1, out=str(modified)).record
        assert record["commits"] == {
            "kept:Mine": {"commit": git("rev-parse HEAD"), "modified": modified}
        }
