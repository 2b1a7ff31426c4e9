"""A method is the runs that differ only in their seed. This estimates its means."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from clbench.results import Result, summarise
from clbench.tools.report.quantities import Quantity, quantities

SPREADS = {"se": "standard error", "sd": "standard deviation"}


@dataclass(frozen=True)
class Estimate:
    mean: float
    standard_error: float | None
    standard_deviation: float | None
    n: int

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Estimate | None":
        if not (known := [value for value in values if value is not None]):
            return None
        mean, n = fmean(known), len(known)
        if n == 1:
            return cls(mean, None, None, n)
        deviation = math.sqrt(sum((value - mean) ** 2 for value in known) / (n - 1))
        return cls(mean, deviation / math.sqrt(n), deviation, n)

    def spread(self, kind: str) -> float | None:
        return self.standard_error if kind == "se" else self.standard_deviation


@dataclass(eq=False)
class Method:
    runs: list[Result]
    """One per seed, each cut to the comparison's length."""
    uncut: list[Result]
    """Those that end there. Only their costs are those of this length."""
    name: str
    code: str
    """The version of the strategies' code."""
    settings: str = ""
    """What tells it from the other methods of its comparison."""
    label: str = ""
    """Its name, with only what tells it from others of that name."""
    style: int | None = None
    """The number of its colour and marker, if figures show it."""
    scale: tuple[NDArray[np.float64], NDArray[np.float64]] | None = None
    """For scores without a common unit: per task, the score that counts as 0, and the span to 1."""

    @property
    def first(self) -> Result:
        return self.runs[0]

    @cached_property
    def metrics(self) -> list[dict[str, float | None]]:
        """Each seed's metrics, of normalised scores if there is a `scale`."""
        if self.scale is None:
            return [run.metrics for run in self.runs]
        (zero, span), found = self.scale, []
        for run, matrix in zip(self.runs, self.matrices(), strict=True):
            main, *others = run.record["measures"]
            matrices = {main: matrix} | {name: run.measure(name).to_numpy() for name in others}
            scaled = {"untrained": list((run.record["untrained"] - zero) / span), "curves": []}
            found.append(summarise(matrices, run.record | scaled))
        return found

    @cached_property
    def quantities(self) -> list[Quantity]:
        if self.scale is None:
            return quantities(self.first)
        further = [f"average_{name}" for name in self.first.record["measures"][1:]]
        return [
            own if own.name in further else replace(own, percent=True)
            for own in quantities(self.first)
        ]

    def estimate(self, metric: str) -> Estimate | None:
        return Estimate.of(own.get(metric) for own in self.metrics)

    def by_seed(self, metric: str) -> dict[int, float]:
        values = zip(self.runs, (own.get(metric) for own in self.metrics), strict=True)
        return {run.seed: value for run, value in values if value is not None}

    def minus(self, other: dict[int, float], metric: str) -> Estimate | None:
        """Return the difference from another's `by_seed`, paired over the seeds that both have."""
        ours = self.by_seed(metric)
        return Estimate.of(ours[seed] - other[seed] for seed in ours if seed in other)

    def raw_matrices(self) -> NDArray[np.float64]:
        """Return (seeds, visits, tasks)."""
        return np.stack([run.matrix.to_numpy() for run in self.runs])

    def matrices(self) -> NDArray[np.float64]:
        zero, span = self.scale or (0, 1)
        return (self.raw_matrices() - zero) / span
