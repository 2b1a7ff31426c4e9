"""How each metric of a run is shown: its place, its heading, its unit and its better end."""

from dataclasses import dataclass

from clbench.errors import unknown
from clbench.results import Result

_HEADINGS = {
    "average_accuracy": "average",
    "backward_transfer": "backward",
    "forward_transfer": "forward",
    "learning_accuracy": "learning",
}
_LOWER_IS_BETTER = ("forgetting",)


@dataclass(frozen=True)
class Quantity:
    name: str
    heading: str
    percent: bool
    sign: int
    """1 if higher is better, -1 if lower is, and 0 if nobody has said."""

    def text(self, value: float, sign: str = "") -> str:
        if self.percent:
            return f"{100 * value:{sign}z.2f}"
        return f"{value:{sign}z.2f}" if abs(value) >= 1 else f"{value:{sign}z#.3g}"


def quantities(run: Result) -> list[Quantity]:
    """Describe a run's metrics. The first is the headline, by which methods are ranked and paired.

    A metric is in the unit of the first measure, unless it is the average of a further one.
    """
    further = {f"average_{measure}": measure for measure in run.record["measures"][1:]}
    found = []
    for name in run.metrics:
        if measure := further.get(name):
            # A measure that only `Task.score` names has just that name to go by.
            percent = measure.endswith("accuracy")
            unit = run.record.get("units", {}).get(measure, {"percent": percent, "sign": percent})
            heading = measure.replace("_", " ")
            found.append(Quantity(name, heading, unit["percent"], int(unit["sign"])))
        else:
            heading = _HEADINGS.get(name, name.removeprefix("average_").replace("_", " "))
            sign = -1 if name in _LOWER_IS_BETTER else 1
            found.append(Quantity(name, heading, run.in_percent, sign))
    return found


def named(name: str, known: list[Quantity]) -> str:
    """Return the metric that a name or a heading stands for."""
    names = {text: own.name for own in known for text in (own.heading.replace(" ", "_"), own.name)}
    if (found := names.get(name.replace(" ", "_"))) is None:
        raise unknown("metric", name, names)
    return found
