"""Whole runs of pmnist100 on a GPU. Each is cut off at a time limit, so that all end in time."""

import contextlib
import subprocess
import sys

import pytest

import clbench


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options", "limit"),
    [
        ("xdg+si, target 60 s", "--strategy xdg+si", 100),
        ("eight seeds of xdg+si, target three times one", "--strategy xdg+si --seeds 8", 200),
        ("dense si, target 120 s", "--strategy si", 140),
    ],
)
def test_pmnist100(name, options, limit, tmp_path, timed, figures):
    line = f"-m clbench run --scenario pmnist100 --device cuda {options} --out"

    def run():
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run([sys.executable, *line.split(), tmp_path], check=True, timeout=limit)

    timed(name, run, rounds=1)
    result = clbench.load_all(tmp_path)[0]
    figures[f"{name}: tasks done"] = result.visits
    figures[f"{name}: average accuracy"] = result.metrics["average_accuracy"]
