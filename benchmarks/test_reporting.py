"""`clbench report` over many stored runs."""

import subprocess
import sys

import numpy as np
import pytest

import clbench
from clbench import results


@pytest.mark.parametrize(
    ("methods", "seeds"), [(100, 1), (1000, 1), (10_000, 1), (10, 100), (10, 1000)]
)
def test_a_report_takes_time_in_step_with_its_runs(tmp_path, timed, methods, seeds):
    """They are noisy copies of one run of 20 tasks, and each method is another strength."""
    settings = {"steps": 1, "hidden": 20}
    run = clbench.run("pdigits20", "xdg+si", settings=settings, out=tmp_path / "one", quiet=True)
    noise = np.random.default_rng(0)
    for number in range(methods * seeds):
        record = run.record | {"seed": number % seeds, "hash": str(number)}
        record["config"] = run.config | {"si.c": number // seeds / 1000}
        matrices = {"accuracy": run.matrix.to_numpy() + noise.random(run.matrix.shape) / 2}
        record["metrics"] = results.summarise(matrices, record)
        results.write(tmp_path / "runs" / str(number), record, matrices)
    command = [sys.executable, "-m", "clbench", "report", "runs", "--out", "report"]
    timed(
        f"a report over {methods:,} methods x {seeds:,} seeds",
        lambda: subprocess.run(command, cwd=tmp_path, check=True, capture_output=True),
        rounds=1,
    )
