"""The rules. Each returns None, or what is wrong and how to mend it."""

from collections.abc import Callable
from dataclasses import replace
from unittest import mock

from torch import nn

from clbench.core.classification import Classification, Examples
from clbench.core.phase import Step
from clbench.core.run import Run
from clbench.core.scenario import Curriculum
from clbench.errors import ClbenchError, Refused
from clbench.runs.learner import Learner, Watcher
from clbench.tools.check.capture import declarations_hold
from clbench.tools.check.choices import choices_use_only_the_input
from clbench.tools.check.probes import ProbeGates
from clbench.tools.check.trial import HELD_OUT, ROUNDING, VISITS, Skipped, Subject, finish, watch

# Real data sets hold a few duplicates.
_SHARED_INPUTS_ALLOWED = 0.02
_TRAINING = ("train", "sample", "take", "batches", "draw")


def repeatable(subject: Subject) -> str | None:
    if difference := subject.baseline().differs(finish(subject.learner())):
        return (
            f"two runs under one seed differ in {difference}. Draw from `run.generator`, `streams` "
            "or the global generators, and keep no state on a class or in a module."
        )
    return None


def exact_resume(subject: Subject) -> str | None:
    if not all(strategy.resumable for strategy in subject.strategies()):
        raise Skipped("it declares resumable = False")
    try:
        difference = subject.baseline().differs(finish(subject.learner(), subject.resumed))
    except ClbenchError as error:
        return str(error)
    if difference:
        return (
            f"a resumed run differs from an unbroken one in {difference}. Keep what lasts between "
            "tasks in the strategy's attributes, or in the model's parameters and buffers."
        )
    return None


def engines_agree(subject: Subject) -> str | None:
    if any(strategy.overrides("learn") for strategy in subject.strategies()):
        raise Skipped("it brings its own training loop")
    for variant in (subject, replace(subject, strategy=[subject.strategy, ProbeGates])):
        try:
            with subject.exactly():
                fast, plain = (
                    finish(variant.learner(exact_engine=e)) for e in ("auto", "reference")
                )
        except Refused:
            continue
        if difference := fast.differs(plain, ROUNDING):
            return (
                f"the fast engine differs from the reference in {difference}. Check the network's "
                "`axes` and `normalises_units`, and the optimiser's `elementwise`; use nn.Dropout "
                "layers; and let no result depend on how a tensor is laid out in memory."
            )
    return None


def scoring_changes_nothing(subject: Subject) -> str | None:
    learner = subject.learner()

    class Scoring(Watcher):
        pause_every = 2

        def stepped(self, step: Step) -> None:
            if step.index in (1, 3):
                learner.scorer.score(step.phase.task, step.model, step.phase.name)

    def score_all(learner: Learner) -> Learner:
        for index in learner.run.order[:VISITS]:
            learner.scorer.score(learner.run.tasks[index])
        return learner

    if difference := subject.baseline().differs(finish(learner, score_all, Scoring())):
        return (
            f"scoring more often changes {difference}. A module may change its own state only "
            "while `self.training` is true, and `score` may change nothing."
        )
    return None


def _reads(subject: Subject, attributes: tuple[str, ...]) -> list[tuple[int, int]]:
    """Return (visit, task) for each use of some attributes of a task while training."""
    reads: list[tuple[int, int]] = []
    visit = 0

    def prepare(curriculum: Curriculum) -> None:
        watch(curriculum.tasks, attributes, lambda task: reads.append((visit, task)))

    def build_network(run: Run) -> nn.Module:
        before, network = len(reads), run.scenario.build_network(run.tasks)
        # The scenario may look at every task's training labels, to size its network.
        del reads[before if attributes is _TRAINING else len(reads) :]
        return network

    with mock.patch.object(Run, "build_network", build_network):
        learner = subject.learner(prepare=prepare)
        while (visit := learner.run.visit) < min(VISITS, len(learner.run.order)):
            learner.learn(Watcher())
    return reads


def no_test_data(subject: Subject) -> str | None:
    if reads := _reads(subject, HELD_OUT):
        return (
            f"the held-out data of task {reads[0][1] + 1} is read during training. Use `sample` or "
            "`train`, never `scored` or `score`."
        )
    return None


def no_future_tasks(subject: Subject) -> str | None:
    if any(strategy.sees_all_tasks for strategy in subject.strategies()):
        raise Skipped("it declares sees_all_tasks = True")
    order = subject.curriculum().order
    if early := [t for visit, t in _reads(subject, _TRAINING) if t not in order[: visit + 1]]:
        return (
            f"task {early[0] + 1} is read before its turn. Use `phase.task` and "
            "`run.past_tasks`, or declare `sees_all_tasks = True`."
        )
    return None


def splits_are_disjoint(subject: Subject) -> str | None:
    usual, tuning = (subject.curriculum(score_on=on).tasks[:2] for on in ("test", "validation"))
    for test, validation in zip(usual, tuning, strict=True):
        if not (isinstance(test, Classification) and isinstance(validation, Classification)):
            raise Skipped("its tasks store no examples")
        held_out = _inputs(test, test.scored), _inputs(validation, validation.scored)
        tuning_train = _inputs(validation, validation.train)
        pairs = {
            "training and test": (_inputs(test, test.train), held_out[0]),
            "training and validation": (tuning_train, held_out[1]),
            "validation and test": held_out,
            "tuning's training and test": (tuning_train, held_out[0]),
        }
        for name, (one, other) in pairs.items():
            if len(one & other) > _SHARED_INPUTS_ALLOWED * min(len(one), len(other)):
                return (
                    f"the {name} splits of {test.name} share {len(one & other)} inputs. Under "
                    "`score_on=validation`, cut both parts from the training data with "
                    "`Examples.hold_out`."
                )
    return None


def _inputs(task: Classification, examples: Examples) -> set[int]:
    return {hash(row.tobytes()) for batch in task.batches(examples) for row in batch.x.numpy()}


Rule = Callable[[Subject], str | None]

_FOR_ALL: dict[str, Rule] = {
    "repeatable under a seed": repeatable,
    "resumes exactly": exact_resume,
    "fast engine equals the reference": engines_agree,
    "static code replays and stacks": declarations_hold,
    "scoring has no side effects": scoring_changes_nothing,
    "reads no test data": no_test_data,
}
FOR_STRATEGIES = _FOR_ALL | {
    "reads no future task": no_future_tasks,
    "infers tasks from the input alone": choices_use_only_the_input,
}
FOR_SCENARIOS = _FOR_ALL | {"splits don't overlap": splits_are_disjoint}
