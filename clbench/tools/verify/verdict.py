"""The judgement of one number."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from clbench.config.card import Published

Reading = Literal[
    "reproduced", "weak evidence", "above", "below", "too few seeds", "not run", "failed"
]

# In points. Rival methods are seldom further apart, so a wider tolerance would pass the wrong one.
_WIDEST_TELLING_TOLERANCE = 5
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Verdict:
    scenario: str
    strategy: str
    settings: str
    tasks: int
    source: str
    target: float | None
    reading: Reading
    ours: float | None = None
    tolerance: float | None = None
    seeds: int = 0
    remark: str = ""
    fails: bool = False

    @property
    def compared(self) -> bool:
        return self.reading in ("reproduced", "weak evidence", "above", "below")

    @property
    def name(self) -> str:
        return " ".join(filter(None, [self.strategy, self.settings, f"after {self.tasks} tasks"]))


def reading_of(ours: float, target: float, tolerance: float) -> Reading:
    if abs(ours - target) <= tolerance + _ROUNDING:
        return "reproduced"
    return "above" if ours > target else "below"


def judge(row: Published, percents: Sequence[float]) -> tuple[Reading, bool, str]:
    """Return how our seeds' mean reads, whether that fails the check, and a remark."""
    ours, tolerance = fmean(percents), row.tolerance_for(len(percents))
    reading = reading_of(ours, row.percent, tolerance)
    fails, remark = reading != "reproduced", ""
    if fails and row.miss:
        gap, known_gap = ours - row.percent, row.miss.percent - row.percent
        fails = gap * known_gap < 0 or abs(gap) > abs(known_gap) + row.miss.noise
        state = "worse than the miss" if fails else "a miss"
        remark = f"{state} on record at {row.miss.percent}: {row.miss.cause}"
    if len(percents) < row.seeds:
        # Too few seeds can't confirm a number, but a mean beyond their tolerance still fails.
        return "too few seeds", fails, f"it needs {row.seeds}" + f", and is {reading}" * fails
    if reading == "reproduced" and tolerance > _WIDEST_TELLING_TOLERANCE:
        passing = max(0, row.percent - tolerance), min(100, row.percent + tolerance)
        return "weak evidence", False, "anything from {:.0f} to {:.0f} would pass".format(*passing)
    return reading, fails, remark
