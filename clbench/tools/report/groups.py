"""Sort runs into methods, whose seeds may be averaged, and comparisons, which share a protocol."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clbench.config.card import card_of, components
from clbench.config.stored import installed
from clbench.core.settings import defaults, options
from clbench.results import Result
from clbench.results.metrics import metrics
from clbench.ui.tables import pairs


@dataclass(frozen=True)
class Estimate:
    mean: float
    standard_error: float | None
    n: int

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Estimate | None":
        known = np.array([value for value in values if value is not None], float)
        if not len(known):
            return None
        error = float(known.std(ddof=1) / np.sqrt(len(known))) if len(known) > 1 else None
        return cls(float(known.mean()), error, len(known))


@dataclass
class Method:
    """Runs that differ only in their seed."""

    runs: list[Result]
    settings: str = ""
    """What tells it from the other methods of its comparison."""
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
        zero, span = self.scale
        return [
            metrics(matrix, run.record["order"], list((run.record["untrained"] - zero) / span))
            for run, matrix in zip(self.runs, self.matrices(), strict=True)
        ]

    @property
    def label(self) -> str:
        return f"{self.first.strategy} {self.settings}".strip()

    def estimate(self, metric: str) -> Estimate | None:
        return Estimate.of([own.get(metric) for own in self.metrics])

    def minus(self, other: "Method") -> Estimate | None:
        """Return the difference in the average score, paired over the seeds that both have."""
        ours, theirs = (
            {
                r.seed: own["average_accuracy"] or 0.0
                for r, own in zip(method.runs, method.metrics, strict=True)
            }
            for method in (self, other)
        )
        return Estimate.of([ours[seed] - theirs[seed] for seed in ours.keys() & theirs.keys()])

    def raw_matrices(self) -> NDArray[np.float64]:
        """Return (seeds, visits, tasks)."""
        return np.stack([run.matrix.to_numpy() for run in self.runs])

    def matrices(self) -> NDArray[np.float64]:
        zero, span = self.scale or (0, 1)
        return (self.raw_matrices() - zero) / span


@dataclass
class Comparison:
    """Methods under one protocol, best first."""

    title: str
    methods: list[Method]

    @property
    def first(self) -> Result:
        return self.methods[0].first


def comparisons(results: Sequence[Result]) -> list[Comparison]:
    tree: dict[str, dict[str, dict[int, Result]]] = defaultdict(lambda: defaultdict(dict))
    for run in (run for run in results if run.complete):
        key = json.dumps([run.scenario, run.visits, _protocol(run)], sort_keys=True, default=str)
        method = json.dumps([sorted(components(run.strategy)), _identity(run)], sort_keys=True)
        tree[key][method][run.seed] = run
    found = [
        [Method([seeds[seed] for seed in sorted(seeds)]) for seeds in tree[key].values()]
        for key in sorted(tree)
    ]
    protocols = [_protocol(methods[0].first) for methods in found]
    titled = []
    for methods, protocol in zip(found, protocols, strict=True):
        run = methods[0].first
        rivals = [
            p for m, p in zip(found, protocols, strict=True) if m[0].first.scenario == run.scenario
        ]
        title = f"{run.scenario}, {run.visits} tasks, {run.record['setting']}-incremental"
        title += f", {run.config['score_on']} data"
        own = {
            k: v for k, v in _varying(protocol, rivals).items() if k not in ("setting", "score_on")
        }
        if "data" in own and run.config.get("data"):
            own["data"] = f"{run.config['data']} ({own['data'][:6]})"
        _label(methods)
        if not run.in_percent:
            _normalise(methods)
        methods.sort(key=lambda method: -_average(method))
        titled.append(Comparison(f"{title}, {pairs(own)}" if own else title, methods))
    return titled


def _normalise(methods: Sequence[Method]) -> None:
    """In each task, 0 is the untrained score, and 1 the best mean that any method reached."""
    zero = np.mean([run.record["untrained"] for method in methods for run in method.runs], 0)
    best = np.nanmax([method.raw_matrices().mean(0) for method in methods], (0, 1))
    for method in methods:
        method.scale = zero, np.where(best > zero, best - zero, np.maximum(abs(zero), 1))


def _average(method: Method) -> float:
    estimate = method.estimate("average_accuracy")
    return estimate.mean if estimate else -np.inf


def _protocol(run: Result) -> dict[str, Any]:
    """A value that the scenario ships for this method belongs to the method, and is shown there."""
    found = {key: run.config[key] for key in run.record["protocol"] if "." not in key}
    if scenario := installed("scenario", run.scenario):
        usual = {k: v for k, v in defaults(scenario).items() if options(scenario)[k].protocol}
        entries = card_of(scenario).tuned_for(components(run.strategy), run.config)
        shipped = {key: value for entry in entries for key, value in entry.values.items()}
        # A setting that is newer than the run was, in effect, at its default.
        found = usual | {k: v for k, v in found.items() if k not in shipped or shipped[k] != v}
    return found | {"data": run.record["data"]}


def _identity(run: Result) -> dict[str, Any]:
    unhashed = run.record.get("unhashed", ())
    code = {f"{name}.code": digest[:6] for name, digest in run.record["sources"].items()}
    return {key: value for key, value in run.config.items() if key not in unhashed} | code


def _varying(own: dict[str, Any], rivals: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {k: v for k, v in own.items() if any(rival.get(k, v) != v for rival in rivals)}


def _label(methods: Sequence[Method]) -> None:
    """Show a strategy's setting where the same combination has others, and a scenario's always."""
    identities = [_identity(method.first) for method in methods]
    for method, own in zip(methods, identities, strict=True):
        twins = [
            identity
            for other, identity in zip(methods, identities, strict=True)
            if components(other.first.strategy) == components(method.first.strategy)
        ]
        of_scenario = {k: v for k, v in _varying(own, identities).items() if "." not in k}
        method.settings = pairs(of_scenario | _varying(own, twins))
