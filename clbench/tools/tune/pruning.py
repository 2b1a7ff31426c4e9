"""Stop a trial that looks lost. It is a guess, and can stop the one that would have won."""

from collections.abc import Sequence

from clbench.ui.progress import Progress

# What past tasks are assumed to regain at most, on average. Some runs regain more.
_RECOVERY = 0.01


class Hopeless(BaseException):
    """Stops a run as an interruption does, so that its folder doesn't read as failed."""


class Pruner(Progress):
    """Stops a trial that wouldn't catch the best even if all later tasks and seeds were perfect.

    Comparing trials midway would favour weak penalties, which lead early and lose late.
    """

    def __init__(self, earlier_seeds: Sequence[float], seeds: int, best: float) -> None:
        self.needed = seeds * best - sum(earlier_seeds) - (seeds - 1 - len(earlier_seeds))

    def started(self, label: str, done: int, total: int) -> None:
        self.total = total

    def scored(self, visit: int, task: str, scores: dict[str, float | None]) -> None:
        if scores["average"] is None or visit == self.total:
            return
        if (
            visit * (scores["average"] + _RECOVERY) + self.total - visit
        ) / self.total < self.needed:
            raise Hopeless
