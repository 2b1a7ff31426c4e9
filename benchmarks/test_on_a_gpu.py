"""Whole runs, and a step of each family of method: alone, stacked, and in Avalanche.

The targets are for an H100. A run that is cut off, or a stack that isn't one, has no figure.
"""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from test_steps import avalanche_at_second_task

import clbench
from clbench.config.spec import Resolver
from clbench.engine.driver import together
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.learner import Learner, Watcher
from clbench.runs.shared_data import SharedData

pytestmark = pytest.mark.gpu

CUT_OFF_AT_TIMES_THE_TARGET = 1.5
TINY = {"steps": 4, "hidden": 40}
ONLINE = {"ewc_lambda": 1.0, "mode": "online", "decay_factor": 1.0}
FAMILIES = {
    # Our strategy: its scenario, steps per task, and Avalanche's counterpart with its arguments.
    "finetune": ("pmnist100", 1000, "Naive", {}),
    "xdg+si": ("pmnist100", 1000, None, {}),
    "si": ("pmnist100", 1000, "SynapticIntelligence", {"si_lambda": 1.0}),
    "ewc": ("pmnist100", 1000, "EWC", ONLINE),
    "replay": ("pmnist100", 1000, "Replay", {"mem_size": 2000}),
    "agem": ("pmnist100", 500, "AGEM", {"patterns_per_exp": 1000, "sample_size": 256}),
    "derpp": ("pmnist100", 500, None, {}),
    "gpm": ("pmnist10-small", 1000, None, {}),
    "supsup": ("pmnist10-small", 1000, None, {}),
    "lwf": ("pmnist100", 500, "LwF", {"alpha": 1.0, "temperature": 2.0}),
    "hat": ("pmnist100", 500, None, {}),
    "progress-compress": ("pmnist100", 250, None, {}),
    "xdg+context+si": ("cognitive20", 50, None, {}),
}


@pytest.fixture
def tiny(request):
    return request.config.getoption("--tiny-on-cpu")


@pytest.fixture
def device(tiny):
    return "cpu" if tiny else "cuda"


def finishing(function, device):
    def call():
        function()
        torch.get_device_module(device).synchronize()

    return call


@pytest.mark.parametrize(
    ("strategy", "seeds", "target"), [("xdg+si", 1, 30), ("xdg+si", 8, 90), ("si", 1, 90)]
)
def test_a_whole_run(strategy, seeds, target, tiny, device, tmp_path, timed, figures):
    name, tasks = f"pmnist100 {strategy} x{seeds} (target {target})", 2 if tiny else 100
    line = f"-m clbench run --scenario pmnist100 --strategy {strategy} --seeds {seeds}"
    line += f" --tasks {tasks} --stack {seeds} --device {device}"
    line += "".join(f" --set {key}={value}" for key, value in TINY.items() if tiny)
    command = [sys.executable, *line.split(), "--out", tmp_path]

    def run():
        try:
            subprocess.run(command, check=True, timeout=CUT_OFF_AT_TIMES_THE_TARGET * target)
        except subprocess.TimeoutExpired as expired:
            pytest.fail(f"cut off at {expired.timeout:g} s", pytrace=False)

    seconds = timed(name, run, rounds=1)
    results = clbench.load_all(tmp_path)
    assert [result.visits for result in results] == [tasks] * seeds
    accuracies = [result.metrics["average_accuracy"] for result in results]
    figures[f"{name}: average accuracy"] = sum(accuracies) / seeds
    assert tiny or seconds < target


class Plans(Watcher):
    def __init__(self):
        self.plans = []

    def planned(self, phase, plan):
        self.plans.append(plan)


@pytest.mark.parametrize("runs", [1, 8])
@pytest.mark.parametrize("strategy", FAMILIES)
def test_a_step(strategy, runs, tiny, device, timed):
    """The third task, with its set-up and consolidation. A stack's time is divided by its runs."""
    scenario, steps, *_ = FAMILIES[strategy]
    settings, resolver = TINY if tiny else {"steps": steps}, Resolver(scenario, strategy)
    execution = replace(Execution.choose(device=device), stacked=runs > 1)
    jobs = [Job(resolver.resolve(settings, seed), execution) for seed in range(runs)]
    data, watcher = SharedData(), Plans()
    for job in jobs:
        data.adopt(job.curriculum.tasks)
    learners = [Learner(job.spec, job.curriculum, execution) for job in jobs]

    def learn():
        for ended in together([learner.learning(watcher) for learner in learners]):
            if isinstance(ended, Exception):
                raise ended
        unstacked = [plan.stacking.reason for plan in watcher.plans if not plan.stacking]
        assert runs == 1 or not unstacked, f"it didn't stack, as {unstacked[0]}"

    name = f"{strategy} step, {'stacked' if runs > 1 else 'alone'}"
    with execution.applied():
        timed(name, finishing(learn, device), runs * settings["steps"], rounds=1, warmup_rounds=2)


@pytest.mark.parametrize("strategy", [name for name, family in FAMILIES.items() if family[2]])
def test_a_step_of_avalanche(strategy, tiny, device, timed):
    *_, counterpart, arguments = FAMILIES[strategy]
    steps, hidden = TINY.values() if tiny else (100, 2000)
    task = avalanche_at_second_task(counterpart, steps, hidden, device=device, **arguments)
    timed(f"{strategy} step, Avalanche", finishing(task, device), steps, rounds=1)


def test_replay_is_ten_times_as_fast_as_avalanches(tiny, figures):
    assert figures["replay step, Avalanche"] >= (0 if tiny else 10) * figures["replay step, alone"]
