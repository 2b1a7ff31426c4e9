"""`clbench check` passes every built-in, and catches a plugin that breaks each rule."""

import itertools
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch

import clbench
from clbench import Modulator, Strategy
from clbench.config import plugins
from clbench.tools.check import examine
from clbench.tools.check.probes import ProbeScenario


@pytest.mark.parametrize("name", list(plugins.names("strategy")))
def test_a_built_in_strategy_keeps_the_contract(name):
    if ":" in name:
        pytest.importorskip("avalanche")
    clbench.check(name)


@pytest.mark.parametrize("name", list(plugins.names("scenario")))
def test_a_built_in_scenario_keeps_the_contract(name, tiny):
    settings, data_dir = tiny(name)
    clbench.check(plugins.load("scenario", name), settings=settings, data_dir=data_dir)


def nudge(run, amount):
    next(run.model.parameters()).data += 0.01 * amount


class Unseeded(Strategy):
    def consolidate(self, run, phase, trace):
        nudge(run, np.random.default_rng().random())


class HidesState(Strategy):
    def consolidate(self, run, phase, trace):
        run.visits = getattr(run, "visits", 0) + 1
        nudge(run, run.visits)


@dataclass(frozen=True)
class DecayingSGD(clbench.Optimizer):
    elementwise = True

    def change(self, parameter, gradient, moments, t):
        return -self.learning_rate * (gradient + parameter)


class Misdeclares(Strategy):
    def phases(self, run, task):
        yield replace(run.scenario.phase(task), optimizer=DecayingSGD(0.01))


class Counting(Modulator):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def inputs(self, task):
        self.calls += 1
        return {}


class CountsWhileScored(Strategy):
    def setup(self, run):
        run.model.attach("counting", Counting())


class PeeksAtTestData(Strategy):
    def consolidate(self, run, phase, trace):
        self.mean = phase.task.scored.x.mean()


class PeeksAhead(Strategy):
    def setup(self, run):
        self.mean = run.tasks[-1].train.x.mean()


class Anneals(Strategy):
    """Its weight is a Python number, which a replay would freeze."""

    def weight(self, step, calls):
        return 1 / calls

    def terms(self, run, phase):
        calls = itertools.count(1)

        def loss(step):
            return self.weight(step, next(calls)) * step.outputs.square().mean()

        yield clbench.ExtraLoss(loss, static=True)


class StartsLate(Anneals):
    def weight(self, step, calls):
        return float(calls > 10)


class ReadsTheIndex(Anneals):
    def weight(self, step, calls):
        return float(step.index % 1000 == 999)


class Rebinds(Anneals):
    def weight(self, step, calls):
        self.last = getattr(self, "last", step.loss.value).detach() * 0.9
        return self.last


class NearestMean(Strategy):
    def setup(self, run):
        self.means = torch.zeros(len(run.tasks), 64)

    def consolidate(self, run, phase, trace):
        self.means[phase.task.index] = phase.task.train.x.mean(0)

    def infer_tasks(self, run, x):
        return torch.cdist(x, self.means).argmin(1)


class AveragesTheBatch(NearestMean):
    def infer_tasks(self, run, x):
        return super().infer_tasks(run, x.mean(0).expand_as(x))


class LeansOnTheBatch(NearestMean):
    """Only an input whose task is in doubt is swayed."""

    def infer_tasks(self, run, x):
        return super().infer_tasks(run, x.lerp(x.mean(0), 0.3))


class LooksUpTheTestSet(Strategy):
    def infer_tasks(self, run, x):
        distances = [torch.cdist(x, task.scored.x).amin(1) for task in run.tasks]
        return torch.stack(distances).argmin(0)


class TapsTheTask(Strategy):
    """It notes which task prepared the latest batch."""

    latest = 0

    def setup(self, run):
        def noting(index, x):
            TapsTheTask.latest = index
            return x.float()

        for task in run.tasks:
            task.transform = partial(noting, task.index)

    def infer_tasks(self, run, x):
        return torch.full((len(x),), TapsTheTask.latest)


def test_an_honest_choice_of_task_passes():
    (finding,) = (found for found in examine(NearestMean) if found.rule.startswith("infers"))
    assert not finding.problem
    assert not finding.skipped


class Leaks(ProbeScenario):
    def curriculum(self, streams, data_dir):
        curriculum = super().curriculum(streams, data_dir)
        for task in curriculum.tasks:
            task.scored = task.train if self.score_on == "test" else task.scored
        return curriculum


class TunesOnTestData(ProbeScenario):
    """It ignores `score_on`."""


@pytest.mark.parametrize(
    ("plugin", "rule", "remedy"),
    [
        (Unseeded, "repeatable under a seed", "run.generator"),
        (HidesState, "resumes exactly", "strategy's attributes"),
        (Misdeclares, "fast engine equals the reference", "elementwise"),
        (CountsWhileScored, "scoring has no side effects", "self.training"),
        (Anneals, "static code replays and stacks", "a number or a shape in mul changes"),
        (StartsLate, "static code replays and stacks", "replayed steps differ from eager"),
        (ReadsTheIndex, "static code replays and stacks", "reads step.index"),
        (Rebinds, "static code replays and stacks", "replaces a tensor"),
        (PeeksAtTestData, "reads no test data", "never `scored`"),
        (PeeksAhead, "reads no future task", "sees_all_tasks"),
        (TapsTheTask, "infers tasks from the input alone", "changes with the true task"),
        (LooksUpTheTestSet, "infers tasks from the input alone", "held-out data"),
        (AveragesTheBatch, "infers tasks from the input alone", "other examples in its batch"),
        (LeansOnTheBatch, "infers tasks from the input alone", "other examples in its batch"),
        (Leaks, "splits don't overlap", "training and test"),
        (TunesOnTestData, "splits don't overlap", "validation and test"),
    ],
)
def test_a_faulty_plugin_is_caught(plugin, rule, remedy):
    problems = {found.rule: found.problem for found in examine(plugin) if found.problem}
    assert remedy in problems[rule]
    assert plugin is Unseeded or len(problems) == 1
    with pytest.raises(AssertionError, match=rule):
        clbench.check(plugin)


def test_the_command_reports_each_rule(cli):
    ended = cli("check test_contract:PeeksAhead")
    assert (ended.code, ended.out.count("ok "), ended.out.count("FAILED")) == (1, 6, 1)
    assert "skipped reads no future task" in cli("check joint").out
