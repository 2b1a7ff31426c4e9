"""Runs on a real Dask scheduler, on loopback."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import TINY, wait_for

import clbench
from clbench.locks import Lock

distributed = pytest.importorskip("distributed")

LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}


def matrices(out):
    return {path.parent.name: path.read_text() for path in Path(out).glob("*/matrix.csv")}


@pytest.fixture
def cluster():
    """With no worker yet. One made by `scale` is a thread of this process."""
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0", "allowed_failures": 0}
    with distributed.LocalCluster(
        n_workers=0, threads_per_worker=1, processes=False, scheduler_kwargs=scheduler, **LOOPBACK
    ) as own:
        yield own


class Expires(clbench.Strategy):
    """Notes each task that it learns. Its worker is killed in the task that its folder names."""

    def consolidate(self, run, phase, trace):
        if (node := re.fullmatch(r"node(\d+)", Path.cwd().name)) and not run.rehearsal:
            print("learned", run.visit + 1, flush=True)
            time.sleep(0.5)  # A task this long is worth a checkpoint.
            if run.visit + 1 == int(node[1]):
                os.kill(os.getpid(), signal.SIGKILL)


def work_until(task, cluster):
    """Be a worker with a disk of its own, and return the tasks that it got through."""
    command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
    command += ["--nthreads", "1", "--no-nanny", "--host", "127.0.0.1", "--no-dashboard"]
    command += ["--dashboard-address", "127.0.0.1:0"]
    (folder := Path(f"node{task}").resolve()).mkdir()
    env = os.environ | {"TMPDIR": str(folder)}
    ended = subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=200
    )
    return [int(task) for task in re.findall(r"learned (\d+)", ended.stdout)]


def test_a_run_outlives_its_workers_and_goes_on_where_they_stopped(cli, cluster):
    def replace_workers():
        learned = [work_until(2, cluster), work_until(3, cluster)]
        cluster.scale(1)
        return learned

    line = f"run {TINY} --strategy xdg+si+test_cluster:Expires --keep-model --out"
    with ThreadPoolExecutor() as pool:
        workers = pool.submit(replace_workers)
        ended = cli(f"{line} dask --scheduler {cluster.scheduler_address} --worker-wait 3")
    assert ended.code == 0, ended.out + ended.err
    assert workers.result() == [[1, 2], [2, 3]]
    assert "resuming after task 2 of 4" in ended.err
    assert "The cluster has no worker" in ended.err
    assert cli(f"{line} here").code == 0
    assert matrices("dask") == matrices("here") != {}
    files = [{path.name for path in Path(out).glob("*/[!.]*")} for out in ("dask", "here")]
    assert files[0] == files[1]


def test_a_cluster_without_workers_ends_the_command_with_that_cause(cli, cluster):
    ended = cli(f"run {TINY} --strategy si --scheduler {cluster.scheduler_address} --worker-wait 0")
    assert ended.code == 1
    assert "had no worker for 0 minutes" in ended.out


class Fails(clbench.Strategy):
    def consolidate(self, run, phase, trace):
        if run.visit:
            raise KeyError("mine")


def test_a_cluster_extends_waits_for_and_fails_runs_as_this_machine_does(cli, cluster):
    line = f"run {TINY} --strategy si --strategy test_cluster:Fails --seeds 2 --out"
    assert cli(f"{line} here").code == 1
    assert cli(f"run {TINY} --strategy si --tasks 2 --out dask").code == 0
    cluster.scale(1)
    (begun,) = Path("dask").iterdir()
    held = threading.Event()

    def hold_until_the_others_have_ended():
        (lock := Lock(begun / ".lock")).acquire()
        held.set()
        wait_for(lambda: len(matrices("dask")) == 4)
        visits = clbench.load(begun).visits
        lock.release()
        return visits

    with ThreadPoolExecutor() as pool:
        holder = pool.submit(hold_until_the_others_have_ended)
        held.wait()
        ended = cli(f"{line} dask --scheduler {cluster.scheduler_address}")
    assert (ended.code, holder.result()) == (1, 2)
    assert "KeyError: 'mine'" in ended.out
    assert matrices("dask") == matrices("here")


def test_losing_the_scheduler_ends_the_command_with_that_cause(cli, cluster):
    def close_once_it_has_the_run():
        wait_for(lambda: cluster.scheduler.tasks)
        cluster.close()

    with ThreadPoolExecutor() as pool:
        pool.submit(close_once_it_has_the_run)
        ended = cli(f"run {TINY} --strategy si --scheduler {cluster.scheduler_address}")
    assert ended.code == 1
    assert "was lost. The same command continues." in ended.out
