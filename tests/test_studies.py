"""Study files, and running them serially, on local processes and on Dask."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import REPOSITORY, start, wait_for

import clbench
from clbench.config.study import Block, read_study

STUDY = """
scenarios = "pdigits20"
strategies = ["finetune", "xdg+si"]
seeds = [0, 3]
tasks = 3

[set]
steps = 20
hidden = 80
si.c = [0.01, 1]
"""


def matrices(out):
    return {path.parent.name: path.read_text() for path in Path(out).glob("*/matrix.csv")}


def test_a_dry_run_lists_what_is_done(cli):
    Path("study.toml").write_bytes(b"\xef\xbb\xbf" + STUDY.replace("\n", "\r\n").encode())
    assert "6 runs, 0 done" in cli("run study.toml --dry-run").out
    assert not Path("results").exists()
    assert cli("run study.toml --seed 3 --set si.c=1").code == 0
    listing = cli("run study.toml --dry-run").out
    assert "6 runs, 2 done" in listing
    assert ["pdigits20", "xdg+si", "si.c=1.0", "3", "done"] in map(str.split, listing.splitlines())


def test_blocks_take_what_they_leave_out_from_the_top():
    Path("study.toml").write_text(
        f"{STUDY}[[runs]]\nstrategies = 'si'\n"
        f"[[runs]]\nstrategies = 'ewc'\nseeds = 1\nset = {{ steps = 7 }}"
    )
    specs = read_study(Path("study.toml"), Block())
    found = [(spec.strategy_name, spec.seed, spec.scenario.steps) for spec in specs]
    assert found == [("si", 0, 20), ("si", 3, 20)] * 2 + [("ewc", 0, 7)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("strategies", "stratgies", "Unknown key 'stratgies'. Did you mean 'strategies'?"),
        ("si.c =", "si.cc =", "Unknown setting 'si.cc'. Did you mean 'si.c'?"),
        ("[0.01, 1]", "[0.01, -1]", "si.c=-1"),
        ("[0.01, 1]", "[]", "si.c is empty"),
        ("[0, 3]", "'five'", "seeds: "),
        ("steps = 20", "steps = true", "steps=True"),
        ("tasks = 3", "tasks = 3\n[[runs]]\nseed = 1", "runs[1]: Unknown key 'seed'"),
        ("tasks = 3", "tasks 3", "line 5"),
    ],
)
def test_a_typo_is_reported_with_its_key(cli, old, new, message):
    Path("study.toml").write_text(STUDY.replace(old, new))
    ended = cli("run study.toml")
    assert ended.code == 2
    assert ended.err.startswith("Error: study.toml")
    assert message in ended.err


@pytest.mark.parametrize(
    "path", sorted(REPOSITORY.glob("examples/studies/*.toml")), ids=lambda p: p.name
)
def test_the_shipped_studies_resolve(path):
    assert len(read_study(path, Block())) > 1


class Crashes(clbench.Strategy):
    def consolidate(self, run, phase, trace):
        if run.visit:
            os.kill(os.getpid(), signal.SIGKILL)


def test_jobs_give_the_serial_matrices_and_outlive_a_crash(cli):
    Path("study.toml").write_text(STUDY)
    cli("run study.toml --out serial")
    Path("crash.toml").write_text(
        "scenarios = 'pdigits20'\nstrategies = 'test_studies:Crashes'\nset.steps = 1"
    )
    process = start(
        "run crash.toml study.toml --out jobs --jobs 2 --device cpu",
        env=os.environ | {"OMP_NUM_THREADS": "2"},
    )
    assert "failed: its process ended with status -9" in process.communicate()[0]
    assert process.returncode == 1
    assert {k: v for k, v in matrices("jobs").items() if "Crashes" not in k} == matrices("serial")
    assert {run.record["executions"][0]["threads"] for run in clbench.load("jobs")} == {1}


class Waits(clbench.Strategy):
    """The first worker to get here tells its process id, and waits to be killed."""

    def consolidate(self, run, phase, trace):
        marker = Path(os.environ.get("WORKER_MARKER", "."))
        if run.visit == 1 and not marker.exists():
            clbench.write_atomically(marker, str(os.getpid()))
            signal.pause()


def test_dask_gives_the_serial_matrices_after_losing_a_worker(cli, tmp_path):
    pytest.importorskip("distributed")
    Path("study.toml").write_text(
        f"{STUDY}[[runs]]\n[[runs]]\nstrategies = 'test_studies:Waits'\nseeds = 1"
    )
    marker, address_file = tmp_path / "marker", tmp_path / "scheduler.json"
    Path("elsewhere").mkdir()

    def dask(arguments):
        command = [
            Path(sys.executable).with_name("dask"),
            *arguments.split(),
            "--host",
            "127.0.0.1",
        ]
        command += [
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
            "--scheduler-file",
            address_file,
        ]
        return subprocess.Popen(
            command, cwd="elsewhere", env=os.environ | {"WORKER_MARKER": str(marker)}
        )

    processes = [dask("scheduler --port 0")]
    try:
        address = json.loads(wait_for(lambda: address_file.exists() and address_file.read_text()))[
            "address"
        ]
        processes += [dask("worker --nthreads 1 --no-nanny") for _ in range(2)]
        processes.append(
            client := start(f"run study.toml --out dask --scheduler {address} --device cpu")
        )
        wait_for(marker.exists)
        (victim,) = (worker for worker in processes if worker.pid == int(marker.read_text()))
        victim.kill()
        output = client.communicate(timeout=180)[0]
        assert client.returncode == 0, output
    finally:
        for process in processes:
            process.kill()
            process.wait()
    cli("run study.toml --out serial")
    assert matrices("dask") == matrices("serial")
    assert len(matrices("dask")) == 7
    assert not Path("elsewhere/dask").exists()


def test_lists_and_tables_are_values_for_settings_that_take_them():
    Path("study.toml").write_text(
        "strategies = 'si'\n[[runs]]\nscenarios = 'minatar'\nset.titles = ['breakout', 'freeway']\n"
        "[[runs]]\nscenarios = 'avalanche'\nset.arguments = { n_experiences = 5 }"
    )
    games, benchmark = (spec.scenario for spec in read_study(Path("study.toml"), Block()))
    assert (games.titles, benchmark.arguments) == (("breakout", "freeway"), {"n_experiences": 5})


def test_the_command_line_selects_runs_and_a_block_must_know_its_settings(cli):
    Path("study.toml").write_text(STUDY)
    assert "2 runs" in cli("run study.toml --strategy finetune --dry-run").out
    assert "no run of that" in cli("run study.toml --strategy ewc").err
    Path("study.toml").write_text(f"{STUDY}[[runs]]\n[[runs]]\nstrategies = 'ewc'\nset.si.c = 1")
    assert "Unknown setting 'si.c'" in cli("run study.toml").err
