"""`run_all`, `table`, `tune` and `report`, from Python and from a notebook."""

from pathlib import Path

import nbclient
import nbformat
import pandas as pd
import pytest
from support import REPOSITORY

import clbench
from clbench.ui import progress
from clbench_strategies.si import SI

TINY = {"steps": 2, "hidden": 8, "n_tasks": 2}


def test_the_example_notebook_ends_in_one_table_with_paired_differences(monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(Path.cwd()))
    notebook = nbformat.read(REPOSITORY / "examples/new-method.ipynb", as_version=4)
    nbclient.execute(notebook, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [output.output_type for output in outputs] == ["execute_result"] * 3
    page = outputs[-1].data["text/html"]
    assert page.count("vs Fine-tuning") == 1
    assert page.count("<img") >= 3

    frame = clbench.table("results/runs")
    scores = frame.pivot(index="seed", columns="strategy", values="average_accuracy")
    assert scores.shape == (3, 3)
    gain = 100 * (scores["__main__:Tether"] - scores["finetune"])
    (row,) = [line for line in page.splitlines() if "Tether (ours)" in line and "±" in line]
    assert f"{gain.mean():+.2f} ± {gain.sem():.2f}" in row
    assert gain.min() > 0
    assert frame["learning_rate"].nunique() > 1
    assert len(list(Path("results/report").glob("*-scores.tex"))) == 1


def test_a_grid_takes_names_instances_combinations_and_lists_of_values():
    strategies = [SI(c=1), SI(c=2), ["xdg", SI]]
    settings = TINY | {"steps": [2, 3], "xdg.gated": 0.5}
    runs = clbench.run_all("pdigits20", strategies, seeds=range(4, 5), settings=settings, jobs=1)
    frame = clbench.table(runs)
    assert frame["strategy"].tolist() == ["si"] * 4 + ["xdg+si"] * 2
    assert frame["si.c"].tolist()[:4] == [1, 1, 2, 2]
    assert (frame["total_steps"].tolist(), set(frame["seed"])) == ([4, 6] * 3, {4})
    assert runs._repr_html_().count("<tr>") == 7
    stored = clbench.table().sort_values("hash", ignore_index=True)
    pd.testing.assert_frame_equal(
        stored, frame.sort_values("hash", ignore_index=True), check_like=True
    )


def test_a_notebook_keeps_one_line_of_progress_for_each_run(capsys, monkeypatch):
    monkeypatch.setattr(progress, "in_notebook", lambda: True)
    clbench.run_all("pdigits20", "finetune", seeds=2, settings=TINY, jobs=1)
    kept = [line.rpartition("\r")[2] for line in capsys.readouterr().err.split("\n")[:-1]]
    assert [line[:35] for line in kept] == [
        f"pdigits20 finetune seed {n}: task 2/2" for n in (0, 1)
    ]


def test_a_study_is_run_as_the_command_runs_it_and_a_failure_stops_nothing():
    Path("study.toml").write_text(
        'scenarios = "pdigits20"\nstrategies = ["finetune", "si"]\n'
        '[set]\noptimizer = "sgd"\nlearning_rate = [1e30, 0.1]'
    )
    with pytest.warns(UserWarning, match="pdigits20 si seed 0 failed"):
        runs = clbench.run_all("study.toml", SI, settings=TINY, jobs=1, quiet=True)
    assert [(run.strategy, run.status) for run in runs] == [("si", "failed"), ("si", "finished")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 0}, "seeds"),
        ({"seeds": range(10**12)}, "at most"),
        ({"settings": {"step": 1}}, "Did you mean 'steps'"),
    ],
)
def test_bad_arguments_get_one_line(options, message):
    with pytest.raises(clbench.ClbenchError, match=message):
        clbench.run_all("pdigits20", "si", **options)
