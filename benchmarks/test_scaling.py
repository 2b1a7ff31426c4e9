"""Long streams, more data, a shared machine, and start-up."""

import re
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from test_steps import at_second_task, learner_of

from clbench.runs.learner import Watcher

COMMAND = [sys.executable, "-m", "clbench"]


@pytest.fixture(scope="module")
def long_stream():
    return learner_of("pdigits20", "xdg+si", n_tasks=1003)


@pytest.mark.parametrize("task", [2, 1000])
def test_a_task_of_a_long_stream(long_stream, task, timed, figures):
    scenario = long_stream.run.scenario
    long_stream.run.scenario = type(scenario)(n_tasks=1003, steps=1)
    while long_stream.run.visit < task - 1:
        long_stream.learn(Watcher())
    long_stream.run.scenario = scenario
    timed(f"task {task}", lambda: long_stream.learn(Watcher()), scenario.steps)
    figures[f"GB in use at task {task}"] = psutil.Process().memory_info().rss / 1e9


def test_five_thousand_tasks_with_a_kill(tmp_path, figures):
    """The tasks have two steps each, so that the time is the harness's own."""
    settings = "n_tasks=5000 full_row_every=5000 steps=2 hidden=20 batch_size=8"
    line = [*COMMAND, "run", "--scenario", "pdigits20", "--strategy", "xdg+si", "--device", "cpu"]
    line += [word for own in settings.split() for word in ("--set", own)]

    def seconds_at_each_task(out, kill_at=None):
        seconds = {}
        with subprocess.Popen([*line, "--out", tmp_path / out], stderr=subprocess.PIPE) as process:
            for found in filter(None, (re.search(rb"task (\d+)/", own) for own in process.stderr)):
                seconds[int(found[1])] = time.perf_counter()
                if int(found[1]) == kill_at:
                    process.kill()
        return seconds

    seconds = seconds_at_each_task("whole")
    for first in 1, 3999:
        milliseconds = seconds[first + 1000] - seconds[first]
        figures[f"ms for each of 1,000 tasks from task {first}"] = milliseconds
    seconds_at_each_task("killed", kill_at=4000)
    assert min(seconds_at_each_task("killed")) > 1
    whole, killed = (next(tmp_path.glob(f"{out}/*/matrix.csv")) for out in ("whole", "killed"))
    assert whole.read_bytes() == killed.read_bytes()


@pytest.mark.parametrize(
    ("name", "examples"), [("own data", 30_000), ("ten times the data", 300_000)]
)
def test_more_data(name, examples, tmp_path, timed):
    x, y = (
        np.random.default_rng(0).integers(256, size=(examples, 784), dtype=np.uint8),
        np.arange(examples) % 10,
    )
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=255 - x[:10], y_test=y[:10])
    timed(name, at_second_task("permuted", "xdg+si", 500, data=tmp_path / "data.npz"), 500)


@pytest.mark.parametrize(("name", "count"), [("one process", 1), ("two processes", 2)])
def test_sharing_the_machine(name, count, tmp_path, timed):
    """Each process takes every core, as it does by default."""
    line = "run --scenario pmnist100 --strategy xdg+si --tasks 1 --device cpu --out"

    def run_at_once():
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        started = [
            subprocess.Popen([*COMMAND, *line.split(), tmp_path / str(n)], **quiet)
            for n in range(count)
        ]
        assert [process.wait() for process in started] == [0] * count

    timed(name, run_at_once, rounds=1)


def test_help(timed):
    timed(
        "clbench --help",
        lambda: subprocess.run([*COMMAND, "--help"], check=True, capture_output=True),
        rounds=7,
    )


def test_the_imagenet32_reader_at_full_size(tmp_path, timed, figures):
    """It writes 8 GB, and deletes them."""
    pixels = np.random.default_rng(0).integers(256, size=(128_117, 3072), dtype=np.uint8)
    for number in range(1, 11):
        np.savez(
            tmp_path / f"train_data_batch_{number}",
            data=pixels,
            labels=(np.arange(len(pixels)) + number) % 1000 + 1,
        )
    del pixels
    script = (
        "import pathlib, sys; from clbench_scenarios.datasets.imagenet32 import imagenet32\n"
        "root = pathlib.Path(sys.argv[1]); images = imagenet32(root, 'train', root)\n"
        "for task in range(100):\n"
        "    for rows in (images.labels // 10 == task).nonzero()[:, 0].split(256):\n"
        "        images.read(rows)\n"
        "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
    )

    def convert_and_read_all():
        kilobytes = subprocess.check_output([sys.executable, "-c", script, tmp_path])
        figures["GB at the ImageNet32 reader's peak"] = int(kilobytes) * 1024 / 1e9

    try:
        timed("converting and reading 1.28 million images", convert_and_read_all, rounds=1)
    finally:
        for path in tmp_path.rglob("*.*"):
            path.unlink()
