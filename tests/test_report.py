"""`clbench report` and `clbench analyze`."""

import json
import shutil
import statistics
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import TINY

import clbench
from clbench.tools.analyze.measure import _gain
from clbench.tools.report.groups import Estimate
from clbench.tools.report.summary import _cell

AWKWARD = "=a_b & <i>c</i> $x$ [d] 100%|"


def test_means_errors_and_paired_differences(cli):
    cli(f"run {TINY} --strategy finetune --seeds 3")
    cli(f"run {TINY} --strategy xdg+si --seeds 2")
    shutil.copytree("results/runs", "results/copy")
    ended = cli("report results --out report --baseline finetune")
    runs = clbench.load("results/runs")
    plain, gated = ([r.metrics["average_accuracy"] for r in own] for own in (runs[:3], runs[3:]))
    tidy = pd.read_csv("report/report.csv").set_index(["strategy", "quantity"])
    numbers = tidy[["mean", "standard_error", "n"]]
    for key, values in {
        ("finetune", "average_accuracy"): plain,
        ("xdg+si", "difference"): [gated[0] - plain[0], gated[1] - plain[1]],
    }.items():
        mean, error = statistics.mean(values), statistics.stdev(values) / len(values) ** 0.5
        assert numbers.loc[key].tolist() == pytest.approx([mean, error, len(values)])
        assert f"{100 * mean:.2f} ± {100 * error:.2f}" in ended.out
    assert tidy.loc[("xdg+si", "uses_task_ids"), "mean"] == 1
    assert tidy.loc[("finetune", "strategy_bytes"), "mean"] == 0
    assert sorted(path.suffix for path in Path("report").glob("1-*")) == [".pdf"] * 3 + [".png"] * 3


def test_nothing_is_averaged_but_seeds(cli):
    for seed, change in enumerate(
        ["", "--set si.c=7", "--set steps=5", "--tasks 2", "--set score_on=validation"]
    ):
        cli(f"run {TINY} --strategy si --seed {seed} {change}")
    printed = cli("report results").out
    assert "±" not in printed.replace("mean ±", "")
    assert printed.count("Percent, as mean") == 4
    assert "si.c=7.0" in printed
    assert "steps=5" in printed


@pytest.fixture
def awkward(cli, run):
    path = run("finetune").folder / "run.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"strategy": AWKWARD, "scenario": "../<b>"})
    )
    return cli("report results --out report")


def test_names_stay_text_in_every_format(awkward):
    assert AWKWARD in awkward.out
    assert set(pd.read_csv("report/report.csv")["strategy"]) == {f"'{AWKWARD}"}
    assert r"=a\_b \& \<i\>c\</i\> \$x\$ \[d\] 100%\|" in Path("report/report.md").read_text()
    assert r"=a\_b \& \textless{}i\textgreater{}c" in Path("report/report.tex").read_text()
    page = Path("report/report.html").read_text()
    assert "=a_b &amp; &lt;i&gt;c" in page
    assert page.count("src=") == page.count('src="data:image/png') == 3
    assert len(list(Path("report").glob("*.png"))) == 3


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no pdflatex")
def test_the_latex_compiles(awkward):
    document = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    document += r"\begin{document}\input{report/report}\end{document}"
    Path("paper.tex").write_text(document)
    subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], check=True, stdin=subprocess.DEVNULL
    )


def test_the_short_cut_for_perturbations_equals_changing_each_weight():
    torch.manual_seed(0)
    hidden, weight = torch.randn(200, 6).relu() / 10, torch.randn(4, 6)
    labels = (hidden @ weight.T + 0.05 * torch.randn(200, 4)).argmax(1)
    outputs, units = torch.unravel_index(torch.arange(24), (4, 6))

    def right(nudge):
        return ((hidden @ (weight + nudge.view(4, 6)).T).argmax(1) == labels).sum().item()

    expected = [(right(n) + right(-n)) / 2 - right(0 * n) for n in 10 * torch.eye(24)]
    assert _gain(hidden @ weight.T, labels, outputs, hidden[:, units]).tolist() == expected


def test_analyze_finds_importance_to_matter_in_a_whole_run(cli):
    cli("run --scenario pdigits20 --strategy xdg+si --keep-model --device cpu")
    ended = cli("analyze results --out analysis")
    found = pd.read_csv("analysis/perturbation.csv")
    assert (r := found["importance"].corr(found["change"])) < -0.5
    assert f"{r:.3f}" in ended.out


def test_analyze_retrains_what_kept_no_model(cli, run):
    runs = run("si", keep_model=True), run("xdg+si")
    cli(f"analyze {runs[0].folder} {runs[1].folder} --out analysis")
    assert [result.strategy for result in clbench.load("analysis/runs")] == ["xdg+si"]
    counts = pd.read_csv("analysis/layers.csv").groupby(["run", "layer"])["weights"].sum()
    assert counts["si"].tolist() == [64 * 80, 80 * 80, 80 * 10]
    assert len(pd.read_csv("analysis/distance.csv")) == 8
    assert "no importance" in cli(f"analyze {run('xdg').folder}").err


def test_only_shipped_values_differ_within_a_table(cli, mnist_dir):
    line = "run --scenario pmnist100 --tasks 1 --set hidden=10"
    cli(f"{line} --strategy finetune --strategy xdg --set steps=1")
    cli(f"{line} --strategy si --set steps=2")
    printed = cli("report results").out
    assert printed.count("Percent, as mean") == 2
    assert "input_dropout=0.2" in printed


def test_rounding_error_below_zero_has_no_sign():
    assert _cell(Estimate.of([-1e-17])) == "0.00"
