"""The judgement of one number."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from clbench.config.card import Published

Reading = Literal["reproduced", "above", "below", "not run", "failed"]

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
    def name(self) -> str:
        return " ".join(filter(None, [self.strategy, self.settings, f"after {self.tasks} tasks"]))


def reading_of(ours: float, target: float, tolerance: float) -> Reading:
    if abs(ours - target) <= tolerance + _ROUNDING:
        return "reproduced"
    return "above" if ours > target else "below"


def judge(row: Published, percents: Sequence[float]) -> tuple[Reading, bool, str]:
    """Return how our seeds' mean reads, whether that fails the check, and a remark."""
    ours = fmean(percents)
    reading = reading_of(ours, row.percent, row.tolerance_for(len(percents)))
    if reading == "reproduced" or row.miss is None:
        return reading, reading != "reproduced", ""
    gap, known_gap = ours - row.percent, row.miss.percent - row.percent
    worse = gap * known_gap < 0 or abs(gap) > abs(known_gap) + row.miss.noise
    state = "worse than the miss" if worse else "a miss"
    return reading, worse, f"{state} on record at {row.miss.percent}: {row.miss.cause}"
