"""A user's measure, from one function to the report."""

from pathlib import Path

import pytest
import torch
from support import TINY

import clbench


@clbench.measure(percent=True)
def errors(outputs, labels):
    return (outputs.argmax(1) != labels).double().mean()


@clbench.measure(percent=False, lower_is_better=True)
def loss(outputs, labels):
    return torch.nn.functional.cross_entropy(outputs, labels).item()


@clbench.measure(percent=False)
def endless(outputs, labels):
    return float("inf")


@clbench.measure(percent=True)
def each(outputs, labels):
    return outputs.argmax(1) == labels


@clbench.measure(percent=True)
def accuracy(outputs, labels):
    return 1


def test_a_measure_gets_a_matrix_and_changes_nothing_else(run):
    plain, measured = run("xdg+si"), run("xdg+si", settings={"measures": [errors, endless]})
    assert measured.matrix.equals(plain.matrix)
    wrong = measured.measure("errors").to_numpy()
    assert wrong == pytest.approx(1 - plain.matrix.to_numpy(), nan_ok=True)
    assert measured.metrics["average_endless"] is None


def test_only_a_percentage_is_shown_as_one(cli):
    measures = "--set measures=test_measures:errors,test_measures:loss"
    ended = cli(f"run {TINY} --strategy finetune --strategy si {measures}")
    found = [run.metrics for run in clbench.load("results")]
    for own in found:
        cells = f"{own['average_errors']:.2%} {own['average_loss']:.2f} "
        assert cells in " ".join(ended.out.split())
    (table, _) = clbench.report("results", metrics=["errors", "loss"]).tables
    least = min(own["average_loss"] for own in found)
    assert rf"\textbf{{{least:.2f}}}" in table.latex("")
    assert "Percent (but for loss)" in table.text()


def test_a_changed_measure_is_taken_again(run):
    def scaled_by(factor, percent=False):
        @clbench.measure(percent=percent)
        def constant(outputs, labels):
            return factor

        return run("finetune", settings={"measures": constant}, tasks=1)

    assert [scaled_by(factor).metrics["average_constant"] for factor in (2, 3)] == [2, 3]
    assert scaled_by(3, percent=True).record["units"]["constant"]["percent"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TINY} --set measures=loss", "module:function"),
        (f"{TINY} --set measures=test_measures:los", "Did you mean 'loss'"),
        (f"{TINY} --set measures=statistics:mean", "@clbench.measure"),
        (f"{TINY} --set measures=test_measures:each", "one number"),
        (f"{TINY} --set measures=test_measures:accuracy", "already has"),
        ("--scenario cognitive20 --set hidden=8 --set measures=test_measures:loss", "Task.score"),
    ],
)
def test_a_wrong_measure_gets_one_line_before_any_training(cli, line, message):
    ended = cli(f"run {line} --strategy finetune")
    assert (ended.code, ended.err.count("\n")) == (2, 1)
    assert message in ended.err
    assert not Path("results").exists()
