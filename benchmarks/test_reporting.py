"""`clbench report` over many stored runs."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import clbench
from clbench import results

REFERENCE = Path(__file__).parent.parent / "results" / "reference"


def test_a_report_over_a_thousand_runs(tmp_path, timed):
    """They are noisy copies of a run of 100 tasks: 200 strengths with five seeds each."""
    run = clbench.load(next(REFERENCE.glob("pmnist100_si+xdg_seed0_*")))
    noise = np.random.default_rng(0)
    for number in range(1000):
        own = {"seed": number % 5, "hash": str(number)}
        own["config"] = run.config | {"si.c": number // 5 / 1000}
        matrix = run.matrix.to_numpy() - noise.integers(100, size=run.matrix.shape) / 10_000
        (folder := tmp_path / "runs" / str(number)).mkdir(parents=True)
        results.write(folder, run.record | own, {"accuracy": matrix.round(4)})
    command = [sys.executable, "-m", "clbench", "report", "runs", "--out", "report"]
    timed(
        "a report over 1,000 runs",
        lambda: subprocess.run(command, cwd=tmp_path, check=True, capture_output=True),
        rounds=1,
    )
