"""Several runs on this machine: processes, threads and memory."""

import os
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest
import torch
from support import TINY, start, wait_for

import clbench
from clbench.config.spec import Resolver
from clbench.engine.cpu.process import can_fork, thread_count
from clbench.runs.demand import Demand
from clbench.runs.execution import Execution
from clbench.runs.launch import allocation, launch, local, stacks
from clbench.runs.launch.preflight import Survey, preflight

SMALL = {"steps": 10, "hidden": 40, "n_tasks": 2}
LARGE = SMALL | {"steps": 2, "hidden": 800}
GB = 10**9

forks = pytest.mark.skipif(not can_fork(), reason="here workers are spawned")


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr("clbench.runs.execution.cpu_quota", lambda: 64)
    with thread_count(2):
        yield


def specs_of(strategy, seeds, settings=SMALL, tasks=None):
    resolver = Resolver("pdigits20", strategy)
    return [resolver.resolve(settings, seed, tasks) for seed in range(seeds)]


def launched(specs, out="runs", **options):
    return launch(specs, {"out": out, "device": "cpu"}, quiet=True, **options)


def threads_of(result):
    return [execution["threads"] for execution in result.record["executions"]]


@forks
def test_by_default_seeds_share_lasting_workers_and_equal_lone_runs(run, capfd):
    @dataclass
    class FromANotebook(clbench.Strategy):
        def consolidate(self, run, phase, trace):
            Path(f"{os.getpid()}.pid").touch()

    outcomes = launched(specs_of(["si", FromANotebook], 5))
    workers = {int(path.stem) for path in Path().glob("*.pid")} - {os.getpid()}
    assert len(workers) == 2
    assert not any(map(psutil.pid_exists, workers))
    assert capfd.readouterr() == ("", "")
    alone = run(["si", FromANotebook], settings=SMALL, seed=4)
    assert outcomes[4].result.matrix.equals(alone.matrix)
    assert threads_of(outcomes[4].result) == threads_of(alone) == [1]


@forks
def test_workers_read_a_file_that_the_caller_has_open_each_from_its_own_position():
    class Reads(clbench.Strategy):
        def consolidate(self, run, phase, trace):
            if run.visit:
                Path(f"read{run.streams.seed}").write_bytes(archive.read(2))
                wait_for(lambda: len(list(Path().glob("read*"))) == 2)

    Path("archive").write_bytes(b"abcdef")
    with Path("archive").open("rb", buffering=0) as archive:
        archive.read(1)
        launched(specs_of(Reads, 2))
        assert {path.read_bytes() for path in Path().glob("read*")} == {archive.read(2)} == {b"bc"}


@forks
def test_a_worker_can_use_threads_after_its_parent_has():
    torch.ones(10**6).sum()
    outcomes = launch(specs_of("si", 2, LARGE), {"device": "cpu", "threads": 2}, jobs=2, quiet=True)
    assert [threads_of(outcome.result) for outcome in outcomes] == [[2], [2]]


@forks
def test_a_large_network_gets_the_free_cores_and_keeps_them_when_it_resumes(run):
    assert threads_of(run("si", settings=LARGE)) == [2]
    launched(specs_of("si", 2, LARGE, tasks=1))
    assert threads_of(run("si", settings=LARGE, out="runs")) == [1]
    assert threads_of(launched(specs_of("si", 3, LARGE, tasks=1))[2].result) == [2]


@dataclass
class Killed(clbench.Strategy):
    times: int = 1

    def consolidate(self, run, phase, trace):
        deaths = list(Path().glob(f"death-{self.times}-*"))
        if run.visit and len(deaths) < self.times:
            Path(f"death-{self.times}-{len(deaths)}").touch()
            os.kill(os.getpid(), signal.SIGKILL)


@forks
def test_a_killed_run_is_tried_once_more_alone_and_ends_no_other():
    twice = specs_of(Killed, 1, SMALL | {"Killed.times": 2})
    outcomes = launched([*specs_of(Killed, 1), *twice, *specs_of("si", 2)], jobs=2)
    assert [o.error for o in outcomes] == [None, "its process ended with status -9", None, None]


def test_without_fork_a_script_is_never_run_again_unasked(monkeypatch):
    class Local(clbench.Strategy): ...

    monkeypatch.setattr(local, "can_fork", lambda: False)
    assert not local.can_spread(specs_of("si", 2, {"steps": 10**6}), asked=False)
    assert not local.can_spread(specs_of(Local, 2), asked=True)
    assert not any(outcome.error for outcome in launched(specs_of(Local, 2), jobs=2))
    spawned, here = launched(specs_of("si", 2), jobs=2), launched(specs_of("si", 2), "b", jobs=1)
    assert spawned[1].result.matrix.equals(here[1].result.matrix)


class Slow(clbench.Strategy):
    def consolidate(self, run, phase, trace):
        if run.visit:
            Path(f"{os.getpid()}.pid").touch()
            time.sleep(100)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_command_stops_its_workers(number):
    process = start(f"run {TINY} --strategy test_launch:Slow --seeds 3 --jobs 2")
    wait_for(lambda: len(list(Path().glob("*.pid"))) == 2)
    process.send_signal(number)
    output = process.communicate(timeout=60)[0]  # Its workers hold the pipe open while they live.
    assert "Traceback" not in output
    assert [run.status for run in clbench.load_all("results/runs")] == ["interrupted"] * 2


@pytest.mark.parametrize(
    ("cores", "demands", "jobs", "threads"),
    [
        (16, [Demand(small=True)] * 4, 4, [1] * 4),
        (16, [Demand()] * 4, 4, [4] * 4),
        (4, [Demand()] * 9, 4, [1] * 9),
        (16, [Demand(), Demand(small=True)], 2, [16, 1]),
        (16, [Demand(own_bytes=2 * GB, data_bytes=3 * GB)] * 4, 4, [8] * 4),
    ],
)
def test_threads_follow_from_cores_sizes_and_memory(monkeypatch, cores, demands, jobs, threads):
    monkeypatch.setattr(allocation, "cores", lambda: cores)
    monkeypatch.setattr(allocation, "capacity", lambda device: 20 * GB)
    survey, execution = Survey(to_do=dict(enumerate(demands))), Execution.choose(device="cpu")
    plan = allocation.allocate(specs_of("si", len(demands)), survey, execution, None, None)
    assert (plan.jobs, [unit.threads for unit in plan.units]) == (jobs, threads)


@forks
def test_runs_that_together_would_not_fit_in_memory_take_turns(monkeypatch):
    class Exclusive(clbench.Strategy):
        def consolidate(self, run, phase, trace):
            Path("busy").mkdir()
            time.sleep(0.1)
            Path("busy").rmdir()

    monkeypatch.setattr(allocation, "capacity", lambda device: GB)
    assert [outcome.error for outcome in launched(specs_of(Exclusive, 2), jobs=2)] == [None, None]


class Counts(clbench.Strategy):
    """Its term isn't declared static, and acts only from the second task on."""

    def terms(self, run, phase):
        if run.visit:
            yield clbench.ExtraLoss(lambda step: step.index * 1e-6 * step.outputs.sum())


def test_only_runs_that_can_stack_are_grouped():
    specs = [*specs_of("si", 3), *specs_of(Counts, 2)]
    outcomes = launched(specs, jobs=1, stack=2)
    stacked = [outcome.result.record["executions"][0]["stacked"] for outcome in outcomes]
    assert stacked == [True, True, False, False, False]


@dataclass(frozen=True, kw_only=True)
class Noise(clbench.Scenario):
    """A user's scenario, which makes its 8 MB of rows anew for each run."""

    steps: int = 2
    by_seed: bool = False

    def curriculum(self, streams, data_dir):
        generator = torch.Generator().manual_seed(streams.seed * self.by_seed)
        x = torch.randn(1000, 2000, generator=generator)
        examples = clbench.Examples.of(x, torch.arange(1000) % 2)
        task = clbench.Classification("noise", examples, examples, static=True)
        return clbench.Curriculum([task], clbench.fingerprint(x))

    def build_network(self, tasks):
        return clbench.MLP(2000, [2], 2)


@pytest.mark.parametrize(("by_seed", "copies", "sizes"), [(False, 1, [4]), (True, 4, [2, 2])])
def test_a_stack_holds_equal_data_once_and_counts_the_rest(monkeypatch, by_seed, copies, sizes):
    held = {}

    class Looks(clbench.Strategy):
        def consolidate(self, run, phase, trace):
            if not run.rehearsal:
                held[run.streams.seed] = phase.task.train.x

    specs = [Resolver(Noise, Looks).resolve({"by_seed": by_seed}, seed) for seed in range(4)]
    assert all(outcome.result for outcome in launched(specs, jobs=1, stack=4))
    assert len({x.data_ptr() for x in held.values()}) == copies
    monkeypatch.setattr(stacks, "_PROCESS_BYTES", 0)
    demands = preflight(specs, Execution.choose(device="cpu"), stacking=True).to_do
    assert list(map(len, stacks.stacks(specs, demands, 8, room=26e6))) == sizes


def test_a_gpu_takes_stacks_of_eight_or_as_many_as_fit_beside_its_other_jobs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(allocation, "capacity", lambda device: 16 * GB)
    monkeypatch.setattr(allocation, "memory_limit", lambda: 64 * GB)
    execution = replace(Execution.choose(), device=torch.device("cuda"))
    survey = Survey(to_do=dict.fromkeys(range(10), Demand(False, GB, GB // 2, stackable=True)))
    for jobs, sizes in (None, [8, 2]), (2, [4, 4, 2]):
        plan = allocation.allocate(specs_of("si", 10), survey, execution, jobs, None)
        assert [len(unit.numbers) for unit in plan.units] == sizes
