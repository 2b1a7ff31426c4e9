"""The values that a search may try."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clbench.errors import ClbenchError

Point = dict[str, Any]

_GRID_OF_A_RANGE = 5
_LOGARITHMIC_RATIO = 10


@dataclass(frozen=True)
class Axis:
    """A list of values. A `continuous` one stands for the whole range between its ends."""

    values: tuple[Any, ...]
    continuous: bool = False

    @classmethod
    def of_grid(cls, values: Sequence[Any]) -> "Axis":
        numbers = all(isinstance(v, int | float) and not isinstance(v, bool) for v in values)
        return cls(tuple(values), numbers and len(values) > 1)

    @property
    def whole(self) -> bool:
        return all(isinstance(value, int) for value in self.values)

    @property
    def logarithmic(self) -> bool:
        return 0 < _LOGARITHMIC_RATIO * min(self.values) <= max(self.values)

    def is_end(self, value: Any) -> bool:
        """Whether a better value may lie beyond this one. Of two values, either is an end."""
        ranged = len(self.values) > 2 and Axis.of_grid(self.values).continuous
        return ranged and value in (min(self.values), max(self.values))

    def suggest(self, trial: Any, name: str) -> Any:
        if not self.continuous:
            return self.values[trial.suggest_categorical(name, range(len(self.values)))]
        suggest = trial.suggest_int if self.whole else trial.suggest_float
        value = suggest(name, min(self.values), max(self.values), log=self.logarithmic)
        return value if self.whole else float(f"{value:.3g}")


def parse_axis(text: Any, convert: Any) -> Axis:
    """Read a list or `a,b,c` as those values, and `low:high` as a range. `convert` checks each."""
    if isinstance(text, str) and ("," in text or ":" not in text):
        text = [value.strip() for value in text.split(",")]
    if not isinstance(text, str):
        if not (values := tuple(map(convert, text if isinstance(text, Iterable) else [text]))):
            raise ClbenchError("A list of values to search is empty.")
        return Axis(tuple(v for n, v in enumerate(values) if v not in values[:n]))
    ends = Axis.of_grid([convert(end.strip()) for end in text.split(":", 1)])
    if not ends.continuous or ends.values[0] >= ends.values[1]:
        raise ClbenchError(f"A range is low:high, in numbers, and not {text!r}.")
    (low, high), shares = ends.values, [i / (_GRID_OF_A_RANGE - 1) for i in range(_GRID_OF_A_RANGE)]
    points = [
        low * (high / low) ** s if ends.logarithmic else low + (high - low) * s for s in shares
    ]
    rounded = [round(p) if ends.whole else float(f"{p:.3g}") for p in points[1:-1]]
    return Axis(tuple(dict.fromkeys([low, *rounded, high])), continuous=True)


def middle(axes: Mapping[str, Axis]) -> Point:
    return {name: axis.values[len(axis.values) // 2] for name, axis in axes.items()}


def grid(axes: Mapping[str, Axis]) -> list[Point]:
    """List every point, from the middle outwards, so that of equal scores the middle one wins."""

    def from_the_middle(values: tuple[Any, ...]) -> list[Any]:
        return sorted(values, key=lambda value: abs(values.index(value) - len(values) // 2))

    points = itertools.product(*(from_the_middle(axis.values) for axis in axes.values()))
    return [dict(zip(axes, point, strict=True)) for point in points]


def midpoints(axes: Mapping[str, Axis], scored: Sequence[tuple[Point, float]]) -> list[Point]:
    """Masse et al. 2018, section 4.6: halfway from the best strength to its better neighbour.

    The strength is the setting with the most values; the others stay at their best. `scored` has
    the complete trials. Unless both neighbours are among them, both sides are tried.
    """
    numeric = [name for name, axis in axes.items() if Axis.of_grid(axis.values).continuous]
    if not numeric or not scored:
        return []
    name = max(numeric, key=lambda name: len(axes[name].values))
    best, values = max(scored, key=lambda item: item[1])[0], sorted(axes[name].values)
    place = values.index(best[name])
    beside = [best | {name: values[i]} for i in (place - 1, place + 1) if 0 <= i < len(values)]
    if len(known := [item for item in scored if item[0] in beside]) == len(beside):
        beside = [max(known, key=lambda item: item[1])[0]]
    middles = [(best[name] + neighbour[name]) / 2 for neighbour in beside]
    return [best | {name: round(m) if axes[name].whole else float(f"{m:.6g}")} for m in middles]
