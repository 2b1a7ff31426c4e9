"""How each metric of a run is shown: its place, its heading, its unit and its better end."""

from dataclasses import dataclass

from clbench.errors import unknown
from clbench.results import Result

_HEADINGS = {
    "average_accuracy": "average",
    "pooled_accuracy": "pooled",
    "average_incremental_accuracy": "incremental",
    "anytime_accuracy": "anytime",
    "backward_transfer": "backward",
    "forward_transfer": "forward",
    "learning_accuracy": "learning",
}
_LOWER_IS_BETTER = ("forgetting",)
_POOLED = ("pooled_accuracy", "average_incremental_accuracy")


@dataclass(frozen=True)
class Quantity:
    name: str
    heading: str
    percent: bool
    sign: int
    """1 if higher is better, -1 if lower is, and 0 if nobody has said."""
    usual: bool = True
    """Whether a table shows it unasked."""

    def text(self, value: float, sign: str = "") -> str:
        if self.percent:
            return f"{100 * value:{sign}z.2f}"
        return f"{value:{sign}z.2f}" if abs(value) >= 1 else f"{value:{sign}z#.3g}"


def quantities(run: Result) -> list[Quantity]:
    """Describe a run's metrics. The first is the headline, by which methods are ranked and paired.

    A metric is in the unit of the first measure, unless it is the average of a further one.
    """
    further = {f"average_{measure}": measure for measure in run.record["measures"][1:]}
    # A class that hasn't been learned is never predicted, so it has no forward transfer.
    by_class = run.record["setting"] == "class"
    found, unusual = [], ("forward_transfer",) if by_class else _POOLED
    for name in sorted(run.metrics, key=lambda name: not (by_class and name in _POOLED)):
        if measure := further.get(name):
            # A measure that only `Task.score` names has just that name to go by.
            percent = measure.endswith("accuracy")
            unit = run.record.get("units", {}).get(measure, {"percent": percent, "sign": percent})
            heading = measure.replace("_", " ")
            found.append(Quantity(name, heading, unit["percent"], int(unit["sign"])))
        else:
            heading = _HEADINGS.get(name, name.removeprefix("average_").replace("_", " "))
            sign = -1 if name in _LOWER_IS_BETTER else 1
            found.append(Quantity(name, heading, run.in_percent, sign, name not in unusual))
    return found


def named(name: str, known: list[Quantity]) -> str:
    """Return the metric that a name or a heading stands for."""
    names = {text: own.name for own in known for text in (own.heading.replace(" ", "_"), own.name)}
    if (found := names.get(name.replace(" ", "_"))) is None:
        raise unknown("metric", name, names)
    return found
