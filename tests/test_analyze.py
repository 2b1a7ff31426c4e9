"""`clbench analyze`."""

import pandas as pd
import torch

import clbench
from clbench.tools.analyze.measure import _gain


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
