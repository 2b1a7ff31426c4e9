"""The rule that what is declared `static` is so: replayed and stacked, it equals the eager step."""

from dataclasses import replace

from clbench.core.phase import Phase
from clbench.engine.driver import together
from clbench.engine.plan import Choice, Plan
from clbench.runs.learner import Learner, Watcher
from clbench.tools.check.trial import ROUNDING, VISITS, Skipped, Subject, ending, finish

_STEPS = 24
_SEEDS = (0, 1)
_REMEDY = (
    "Static code does the same tensor operations at every step: keep counters and changing "
    "numbers in tensors (`step.number` is one), change those in place, draw from `run.generator`, "
    "and move the rest into a Periodic. Or don't declare it static."
)


class _Plans(Watcher):
    def __init__(self) -> None:
        self.plans: list[Plan] = []

    def planned(self, phase: Phase, plan: Plan) -> None:
        self.plans.append(plan)


def declarations_hold(subject: Subject) -> str | None:
    subject = replace(subject, settings={**subject.settings, "steps": _STEPS})
    with subject.exactly():
        if not subject.learner().can_stack():
            raise Skipped("not all of it is declared static")
        learners = [subject.learner(exact_engine="auto", seed=s, stacked=True) for s in _SEEDS]
        seen = _Plans()
        for _ in learners[0].run.order[:VISITS]:
            for ended in together([learner.learning(seen) for learner in learners]):
                if isinstance(ended, Exception):
                    raise ended
        if not seen.plans[-1].capture and not learners[0].engine.setbacks:
            raise Skipped(seen.plans[-1].capture.reason)
        if setbacks := learners[0].engine.setbacks:
            choice, setback = next(iter(setbacks.items()))
            return f"it is declared static, but gets no {choice}, as {setback.reason}. {_REMEDY}"
        for seed, learner in zip(_SEEDS, learners, strict=True):
            eager = finish(_eager(subject.learner(exact_engine="auto", seed=seed)))
            if difference := ending(learner).differs(eager, ROUNDING):
                return f"replayed steps differ from eager ones in {difference}. {_REMEDY}"
    return None


def _eager(learner: Learner) -> Learner:
    learner.engine.setbacks["capture"] = Choice(False, "it is compared with a replay")
    return learner
