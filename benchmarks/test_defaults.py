"""What default settings make of the machine, and how soon too much is refused. These need MNIST."""

import resource
import subprocess
import sys
import tempfile
import zipfile

import numpy as np
import pytest
import torch
from test_steps import at_second_task, learner_of
from torch import nn

import clbench
from clbench.config.spec import Resolver
from clbench.runs.launch import launch

COMMAND = [sys.executable, "-m", "clbench", "run"]
SMALL = "pmnist5-small", "finetune"


def in_a_new_folder(function):
    def call():
        with tempfile.TemporaryDirectory() as out:
            function(out)

    return call


def launching(pair, seeds, settings, jobs=None):
    specs = [Resolver(*pair).resolve(settings, seed) for seed in range(seeds)]

    def call(out):
        outcomes = launch(specs, {"out": out, "device": "cpu"}, jobs, quiet=True)
        assert all(outcome.result for outcome in outcomes)

    return in_a_new_folder(call)


@pytest.mark.parametrize("seeds", [1, 4])
def test_seeds_by_the_command(seeds, timed):
    line = "--scenario {} --strategy {} --device cpu --seeds {} --out".format(*SMALL, seeds)

    def command(out):
        subprocess.run([*COMMAND, *line.split(), out], check=True, capture_output=True)

    timed(f"command x{seeds}", in_a_new_folder(command), rounds=1)


@pytest.mark.parametrize("seeds", [1, 4])
def test_seeds_from_python(seeds, timed):
    launching(SMALL, 1, {"steps": 10})()
    timed(f"Python x{seeds}", launching(SMALL, seeds, {}), rounds=1)


@pytest.mark.parametrize(("name", "jobs"), [("short runs", None), ("short runs, one job", 1)])
def test_many_short_runs(name, jobs, timed):
    grid = launching(("pdigits20", "xdg+si"), 40, {"steps": 20, "n_tasks": 2}, jobs)
    timed(name, grid, rounds=1, warmup_rounds=1)


@pytest.mark.parametrize(("name", "threads"), [("small step", None), ("small step, one thread", 1)])
def test_a_small_step(name, threads, timed):
    options = {"tasks": 1, "device": "cpu", "threads": threads, "quiet": True}
    run = in_a_new_folder(lambda out: clbench.run(*SMALL, out=out, **options))
    timed(name, run, steps=10_000, rounds=2)


class Undeclared(nn.Module):
    """A user's own module, which isn't static and so takes every step eagerly."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(784, 30), nn.Linear(30, 30), nn.Linear(30, 10)

    def forward(self, x):
        return self.c(self.b(self.a(x.flatten(1)).relu()).relu())


def test_a_small_eager_step(timed):
    class Own(clbench.Strategy):
        def network(self, run):
            return Undeclared()

    timed("small eager step", at_second_task(SMALL[0], Own, 10_000), 10_000, rounds=2)


def test_a_plain_small_step(timed):
    """The task is permuted and scaled beforehand, and the loop is left every thread."""
    run = learner_of(*SMALL).run
    (task, *_), scenario = run.tasks, run.scenario
    data = next(task.batches(task.train, len(task.train)))
    inputs, model = data.x, Undeclared()
    optimizer = torch.optim.SGD(model.parameters(), scenario.learning_rate)

    def train():
        for batch in torch.randint(len(inputs), (scenario.steps, scenario.batch_size)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[batch]), data.y[batch]).backward()
            optimizer.step()

    timed("plain small step", train, scenario.steps, rounds=2)


@pytest.mark.parametrize(
    "line",
    [
        "--scenario pmnist100 --strategy si --seeds 1000000",
        "--scenario pmnist100 --strategy si --set steps=1000000000000",
        "--scenario pmnist100 --strategy si --set hidden=20000",
        "--scenario split --strategy si --set data=huge.npz",
        "ten-million.toml",
    ],
)
def test_a_refusal_within_two_gigabytes(line, timed, tmp_path):
    swept = "".join(f"set.{name} = {list(range(1, 101))}\n" for name in ("steps", "hidden", "si.c"))
    study = f"scenarios = 'pmnist100'\nstrategies = 'si'\nseeds = 10\n{swept}"
    (tmp_path / "ten-million.toml").write_text(study)
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**7, 784)}
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        for name in ("x_train", "y_train", "x_test", "y_test"):
            with archive.open(f"{name}.npy", "w") as file:
                np.lib.format.write_array_header_1_0(file, header)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)

    def refusal():
        command = [*COMMAND, *line.split(), "--device", "cpu"]
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, preexec_fn=cap)
        assert (ended.returncode, ended.stderr.count(b"\n")) == (2, 1)

    timed(f"refusing {line.split(' si ')[-1]} (target 2)", refusal)
