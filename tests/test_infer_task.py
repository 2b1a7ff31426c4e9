"""Scoring without task ids: each example is scored as the task that a strategy chose for it."""

from pathlib import Path

import pytest
import torch
from support import learner_of, same, train, weights

import clbench
from clbench import Refused, Strategy
from clbench.tools.check.probes import ProbeScenario

DOMAIN = {"setting": "domain"}
NEED_IDS = ["context", "hat", "independent", "packnet", "progressive", "split", "supsup", "xdg"]


class ByPixel(Strategy):
    """Right for about a third of the examples."""

    def infer_tasks(self, run, x):
        return (x.flatten(1).sum(1) * 16).long() % 3


def test_a_run_trains_as_it_would_with_ids_and_says_that_it_used_none():
    settings = {"steps": 20, "hidden": 80, "n_tasks": 3, "curve_every": 10}
    told = clbench.run("pdigits20", "xdg+si", settings=settings, quiet=True)
    inferred = clbench.run("pdigits20", "xdg+si+infer-task", settings=settings | DOMAIN, quiet=True)
    assert (told.record["uses_task_ids"], inferred.record["uses_task_ids"]) == (True, False)
    assert inferred.record["curves"] == told.record["curves"]
    assert inferred.metrics["average_task_accuracy"] == 1
    assert inferred.matrix.iloc[-1].equals(told.matrix.iloc[-1])
    assert inferred.measure("task_accuracy").iloc[0, 1] == 0  # Task 2 is yet to be learned.


@pytest.mark.parametrize("name", NEED_IDS)
def test_every_method_that_needs_ids_runs_without_them(name):
    with pytest.raises(Refused, match="infers the task"):
        learner_of(name, settings=DOMAIN)
    told, inferred = learner_of(name), learner_of(f"{name}+infer-task", settings=DOMAIN)
    for learner in (told, inferred):
        train(learner, 2)
    assert same(weights(told), weights(inferred))
    expected = told.scorer.score(told.run.tasks[0]) | {"task_accuracy": 1}
    assert inferred.scorer.score(inferred.run.tasks[0]) == expected


@pytest.mark.parametrize("heads", ["shared", "per-task"])
@pytest.mark.parametrize("name", ["xdg+context", "packnet"])
def test_each_example_is_scored_as_its_chosen_task(name, heads):
    learner = learner_of([name, ByPixel], settings=DOMAIN | {"heads": heads, "steps": 30})
    train(learner, 3)
    task, model = learner.run.tasks[1], learner.run.model
    (batch,) = task.scored_batches()
    chosen = ByPixel().infer_tasks(learner.run, batch.x)
    with learner.run.evaluating(model):
        as_each = torch.stack([model(batch.x, index).argmax(1) for index in range(3)])
    right = as_each.gather(0, chosen[None])[0] == batch.y
    expected = {"accuracy": right.double().mean(), "task_accuracy": (chosen == 1).double().mean()}
    assert learner.scorer.score(task) == pytest.approx({k: float(v) for k, v in expected.items()})
    assert 0.2 < expected["task_accuracy"] < 0.5


def test_choosing_a_task_chooses_its_classes():
    learner = learner_of("infer-task", ProbeScenario, {"setting": "class", "steps": 30})
    plain = learner_of("finetune", ProbeScenario, {"setting": "class", "steps": 30})
    for own in (learner, plain):
        train(own, 3)
    scores = learner.scorer.score(learner.run.tasks[0])
    assert plain.scorer.score(plain.run.tasks[0])["accuracy"] < 0.2 < scores["accuracy"]
    with learner.scorer.predicting(learner.run.tasks[0], learner.run.model, "") as predict:
        x = learner.run.tasks[0].scored.x
        assert torch.equal(predict(x).argmax(1) // 3, predict.choices[0])


@pytest.mark.parametrize("name", ["xdg+si", "supsup"])
@pytest.mark.parametrize(
    ("rule", "per_class"), [("inputs", True), ("features", True), ("certainty", False)]
)
def test_each_rule_finds_the_task_with_and_without_compaction(name, rule, per_class):
    settings = DOMAIN | {"infer-task.rule": rule, "infer-task.per_class": per_class}
    settings |= {"steps": 100, "learning_rate": 0.01, "optimizer": "adam", "hidden": 120}
    learner = learner_of(f"{name}+infer-task", settings=settings)
    train(learner, 3)
    fast = learner.scorer.scores(learner.run.tasks[:3])
    assert sum(scores["task_accuracy"] for scores in fast) / 3 > 0.65
    learner.run.fast = False
    assert learner.scorer.scores(learner.run.tasks[:3]) == fast


def test_the_tasks_of_a_mixed_phase_can_all_be_chosen():
    learner = learner_of("joint+xdg+infer-task", settings=DOMAIN)
    train(learner, 1)
    assert learner.scorer.score(learner.run.tasks[3])["task_accuracy"] == 1


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (lambda x: 0, "an integer for each example"),
        (lambda x: torch.zeros(len(x)), "an integer for each example"),
        (lambda x: torch.full((len(x),), -1), "among tasks 0 to 3"),
    ],
)
def test_a_malformed_choice_is_refused_before_training(answer, reason):
    class Malformed(Strategy):
        def infer_tasks(self, run, x):
            return answer(x)

    with pytest.raises(Refused, match=reason):
        clbench.run("pdigits20", Malformed, settings=DOMAIN | {"n_tasks": 4}, quiet=True)
    assert not list(Path().rglob("run.json"))


def test_what_makes_no_sense_is_refused():
    with pytest.raises(Refused, match="Set setting=domain"):
        learner_of("xdg+infer-task")
    with pytest.raises(Refused, match="each defines `infer_tasks`"):
        learner_of(["infer-task", ByPixel], settings=DOMAIN)
    with pytest.raises(Refused, match="a head for each task"):
        clbench.run("pdigits20", "finetune", settings=DOMAIN | {"heads": "per-task"})
