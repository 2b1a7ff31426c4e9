"""Quick refusals, the limits of a container or a Slurm job, and leaving the caller as it was."""

import errno
import io
import os
import shutil
import subprocess
import sys
import time
import zipfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from numba.core.caching import CacheImpl
from support import TINY

import clbench
from clbench import limits, locks
from clbench.engine.cpu.jit import kernel
from clbench.engine.cpu.process import thread_count
from clbench.runs.execution import Execution, cores

SWEPT = "".join(f"{name} = {list(range(1, 101))}\n" for name in ("steps", "hidden", "si.c"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"run {TINY} --strategy si --seeds 1000000", "1,000,000 runs"),
        ("run study.toml", "10,000,000 runs"),
        ("run study.toml --dry-run", "10,000,000 runs"),
        (f"run {TINY} --strategy si --set steps=1000000000000", "equal to 1000000000"),
        (f"run {TINY} --strategy ewc --set ewc.examples=1000000000000", "equal to 1000000000"),
        (f"run {TINY} --strategy si --set batch_size=1000000000", "1,000,000,000, needs about"),
        (f"run {TINY} --strategy si --set hidden=1000000000", "parameters, needs about"),
        (f"run {TINY} --strategy si --threads 100000", "from 1 to 1,024"),
        ("run --scenario split --strategy si --set data=huge.npz", "needs about 784,000 GB"),
    ],
)
def test_too_much_is_refused_in_one_line(cli, line, message):
    top = "scenarios = 'pdigits20'\nstrategies = 'si'\nseeds = 10\n"
    Path("study.toml").write_text(f"{top}[set]\n{SWEPT}")
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**12, 784)}
    np.lib.format.write_array_header_1_0(claim := io.BytesIO(), header)
    with zipfile.ZipFile("huge.npz", "w") as archive:
        for name in ("x_train", "y_train", "x_test", "y_test"):
            archive.writestr(f"{name}.npy", claim.getvalue())
    ended = cli(line)
    assert (ended.code, ended.err.count("\n")) == (2, 1)
    assert message in ended.err


def test_any_scenarios_stream_has_a_limit():
    with pytest.raises(clbench.ClbenchError, match="may have 10,000 tasks"):
        clbench.Curriculum([], "", order=[0] * 10_001)


def test_a_dry_run_downloads_nothing(cli, monkeypatch):
    monkeypatch.setattr("urllib.request.urlopen", lambda *_, **__: pytest.fail("it downloads"))
    Path("results/runs/split-mnist_si_seed1_0123456789ab").mkdir(parents=True)
    ended = cli("run --scenario split-mnist --strategy si --seeds 2 --data-dir none --dry-run")
    assert ended.code == 0
    assert "to do" in ended.out
    assert "its data is missing" in ended.out
    assert not Path("none").exists()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "50000000"}),
        ("0::/", {"memory.max": "50000000"}),
        ("4:memory:/docker/outside", {"memory/memory.limit_in_bytes": "50000000"}),
    ],
)
def test_the_memory_check_reads_the_jobs_limit(run, monkeypatch, tmp_path, membership, files):
    pretend_cgroup(monkeypatch, tmp_path, membership, files)
    assert limits.memory_limit() == 50_000_000
    with pytest.raises(
        clbench.Refused, match=r"about 0\.2 GB of memory, and this job may use 0\.1"
    ):
        run("si", settings={"hidden": 2000})


@pytest.mark.parametrize(
    ("membership", "files", "granted"),
    [
        ("0::/pod", {"pod/cpu.max": "max 100000", "cpu.max": "250000 100000"}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_cores_follow_a_containers_quota(monkeypatch, tmp_path, membership, files, granted):
    pretend_cgroup(monkeypatch, tmp_path, membership, files)
    with thread_count(4):
        assert cores() == granted


def pretend_cgroup(monkeypatch, root, membership, files):
    for name, text in (files | {"membership": membership}).items():
        clbench.write_atomically(root / name, text + "\n")
    monkeypatch.setattr(limits, "_MEMBERSHIP", root / "membership")
    monkeypatch.setattr(limits, "_CGROUPS", root)


def test_kernels_compile_where_nothing_can_be_cached(monkeypatch):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    assert kernel(lambda x: x + 1)(2) == 3


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_lock_excludes_while_its_holder_lives_and_no_longer(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1.0)
    other = locks.Lock(Path("live/.lock"))
    with clbench.locked(Path("live/.lock")):
        shutil.copytree("live", "killed")  # As a killed job leaves it: nothing renews the copy.
        orphaned = locks.Lock(Path("killed/.lock"))
        assert not other.acquire(blocking=False)
        assert not orphaned.acquire(blocking=False)
        time.sleep(1.2)
        assert not other.acquire(blocking=False)
        assert orphaned.acquire()
    assert other.acquire(blocking=False)
    other.release()
    orphaned.release()


def test_importing_changes_no_variable():
    script = "import os; before = dict(os.environ); import clbench; assert os.environ == before"
    env = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    subprocess.run([sys.executable, "-c", script], check=True, env=env)


def test_a_run_leaves_every_thread_as_it_was(run):
    def state():
        denormals = (torch.full((2**18,), 1e-30) * 1e-10).view(torch.int32).count_nonzero()
        return int(denormals), torch.get_num_threads(), torch.get_rng_state().tolist()

    with thread_count(2):
        before = state()
        run("si", settings={"steps": 2}, tasks=1, threads=3)
        assert state() == before
        with thread_count(3):  # The third thread was made during the run.
            assert state()[0] == 2**18


def test_a_run_on_a_gpu_restores_cudnn(monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(cudnn, "benchmark", True)
    with replace(Execution.choose(), device=torch.device("cuda")).applied():
        assert (cudnn.deterministic, cudnn.benchmark) == (True, False)
    assert (cudnn.deterministic, cudnn.benchmark) == (False, True)
