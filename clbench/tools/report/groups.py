"""Sort runs into comparisons: the methods that met one problem, for one number of tasks."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from clbench.config.card import components
from clbench.results import Result
from clbench.tools.report.choices import Choices, Selector
from clbench.tools.report.methods import Estimate, Method
from clbench.tools.report.problems import Problem, problems, varying
from clbench.tools.report.quantities import Quantity
from clbench.tools.stored_runs import (
    brought_in,
    newest,
    one_per_seed,
    version_name,
    versions,
    written,
)
from clbench.ui.tables import pairs


@dataclass
class Comparison:
    title: str
    methods: list[Method]
    base: Method | None = None
    """What the others are paired with."""
    remarks: list[str] = field(default_factory=list)

    @property
    def first(self) -> Result:
        return self.methods[0].first

    @cached_property
    def quantities(self) -> list[Quantity]:
        return list({q.name: q for method in self.methods for q in method.quantities}.values())

    @cached_property
    def differences(self) -> dict[Method, Estimate]:
        """Each method's headline less the base's, paired by seed."""
        name = self.quantities[0].name
        base = self.base.by_seed(name) if self.base else {}
        found = {m: m.minus(base, name) for m in self.methods if m is not self.base}
        return {method: estimate for method, estimate in found.items() if estimate}


def comparisons(runs: Sequence[Result], choices: Choices) -> list[Comparison]:
    """There is one for each length at which a run ended, and longer runs take part in it."""
    sorter = _Sorter(runs, choices)
    found = [
        comparison
        for problem in problems(runs)
        for visits in sorted({run.visits for run in problem.runs if sorter.asks_for(run)})
        if (comparison := sorter.compare(problem, visits))
    ]
    dated = _among_other_versions([method for own in found for method in own.methods])
    for comparison in found:
        _label(comparison.methods, dated)
    return found


class _Sorter:
    def __init__(self, runs: Sequence[Result], choices: Choices) -> None:
        self.choices = choices
        self.codes = {key: version_name(own) for key, own in _grouped(runs, _version).items()}
        self.names = {components(run.strategy): run.strategy for run in runs}
        choices.require_among(runs, [self._code(run) for run in runs])

    def _code(self, run: Result) -> str:
        return self.codes[_version(run)]

    def asks_for(self, run: Result) -> bool:
        chosen = self.choices.methods
        return run.complete and (not chosen or any(s.matches(run, self._code(run)) for s in chosen))

    def compare(self, problem: Problem, visits: int) -> Comparison | None:
        cut = {run.folder: run.first(visits) for run in problem.runs if run.visits >= visits}
        runs = [run for run in cut.values() if run.metrics["average_accuracy"] is not None]
        uncut = {run.folder for run in problem.runs if run.visits == visits}
        selectors: Sequence[Selector | None] = self.choices.methods
        methods = [m for own in selectors or [None] for m in self._methods(runs, own, uncut)]
        if not methods:
            return None
        comparison = Comparison(problem.title(visits), methods)
        bases = []
        if baseline := self.choices.baseline:
            bases = [method for method in methods if baseline.matches(method.first, method.code)]
            if not bases:
                methods += (bases := self._methods(runs, baseline, uncut))
        self._rank(comparison, bases)
        comparison.remarks += self._remarks(comparison, problem, runs)
        return comparison

    def _methods(
        self, runs: list[Result], selector: Selector | None, uncut: set[Any]
    ) -> list[Method]:
        runs = [run for run in runs if not selector or selector.matches(run, self._code(run))]
        found = []
        for combination, own in _grouped(runs, lambda run: components(run.strategy)).items():
            name = (selector and selector.name) or self.names[combination].replace("__main__:", "")
            if not self.choices.all_versions:
                own = [run for version in newest(versions(own, _own_code)) for run in version]
            for alike in _grouped(own, _settings_key).values():
                every = versions(alike, _version)
                for version in every if self.choices.all_versions else newest(every):
                    seeds = one_per_seed(version)
                    whole = [run for run in seeds if run.folder in uncut]
                    found.append(Method(seeds, whole, name, self._code(seeds[0])))
        return found

    def _rank(self, comparison: Comparison, bases: list[Method]) -> None:
        """The baseline is never picked by its score, which would tune it on test data."""
        if not comparison.first.in_percent:
            _normalise(comparison.methods)
        headline = comparison.quantities[0].name

        def shortfall(method: Method) -> float:
            estimate = method.estimate(headline)
            return -estimate.mean if estimate else np.inf

        if not self.choices.methods:
            comparison.methods.sort(key=shortfall)
        if not (baseline := self.choices.baseline):
            comparison.base = min(comparison.methods, key=shortfall)
        elif not bases:
            comparison.remarks.append(f"Nothing is paired, as {baseline} has no run here.")
        else:
            comparison.base = max(bases, key=lambda method: written(method.runs))
            if len(bases) > 1:
                comparison.remarks.append(
                    f"{baseline} has {len(bases)} rows, and the baseline is the one that ran last. "
                    f'Choose another with --baseline "{baseline} NAME=VALUE".'
                )

    def _remarks(self, comparison: Comparison, problem: Problem, runs: list[Result]) -> list[str]:
        found = []
        if problem.reasons:
            found.append(
                f"Other runs of {comparison.first.scenario} stand apart, as they differ in "
                f"{', '.join(problem.reasons)}."
            )
        shown = {_version(method.first) for method in comparison.methods}
        names = {components(method.first.strategy) for method in comparison.methods}
        older = [r for r in runs if components(r.strategy) in names and _version(r) not in shown]
        if older:
            strategies = ", ".join(sorted({self.names[components(r.strategy)] for r in older}))
            found.append(
                f"Other versions of {strategies} are left out ({len(older)} runs). "
                "--all-versions shows them."
            )
        failed = [
            r for r in problem.runs if r.status == "failed" and components(r.strategy) in names
        ]
        if failed := [run for run in failed if run.visits < comparison.first.visits]:
            strategies = ", ".join(sorted({run.strategy for run in failed}))
            found.append(f"The means leave out runs that failed: {len(failed)} of {strategies}.")
        return found


def _grouped[T, K: Hashable](things: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    found = defaultdict(list)
    for thing in things:
        found[key(thing)].append(thing)
    return found


def _own_code(run: Result) -> tuple[object, ...]:
    """Return the version of the strategies' code, which is the same on every scenario."""
    digests = (run.record["sources"].get(name, "") for name in sorted(components(run.strategy)))
    return components(run.strategy), run.numerics, *digests


def _version(run: Result) -> tuple[object, ...]:
    """Add the version of what the settings name, such as a network's code or a file of weights."""
    return *_own_code(run), *sorted(brought_in(run).items())


def _among_other_versions(methods: Sequence[Method]) -> set[Method]:
    """Return the methods that the report shows in several versions, in any of its tables."""
    found: set[Method] = set()
    for kin in _grouped(methods, lambda method: _own_code(method.first)[:2]).values():
        if len({_own_code(method.first) for method in kin}) > 1:
            found.update(kin)
        for alike in _grouped(kin, lambda method: _settings_key(method.first)).values():
            if len({_version(method.first) for method in alike}) > 1:
                found.update(alike)
    return found


def _settings(run: Result) -> dict[str, Any]:
    """A run that was begun under other numerics, and then resumed, is pooled only with its like."""
    unhashed, earlier = run.record.get("unhashed", ()), run.record["sources"].get("earlier")
    found = {key: value for key, value in run.record["config"].items() if key not in unhashed}
    return found | ({"begun_by": earlier[:6]} if earlier else {})


def _settings_key(run: Result) -> str:
    return json.dumps(_settings(run), sort_keys=True)


def _normalise(methods: Sequence[Method]) -> None:
    """In each task, 0 is the untrained score, and 1 the best mean that any method reached."""
    zero = np.mean([run.record["untrained"] for method in methods for run in method.runs], 0)
    best = np.nanmax([method.raw_matrices().mean(0) for method in methods], (0, 1))
    for method in methods:
        method.scale = zero, np.where(best > zero, best - zero, np.maximum(abs(zero), 1))


def _label(methods: Sequence[Method], dated: set[Method]) -> None:
    """Show a strategy's setting where the same combination has others, and a scenario's always."""
    settings = {
        method: _settings(method.first) | ({"code": method.code} if method in dated else {})
        for method in methods
    }

    def written_out(method: Method, keys: set[str]) -> str:
        return pairs({key: value for key, value in settings[method].items() if key in keys})

    of_scenario = {key for key in varying(settings.values()) if "." not in key} | {"code"}
    for twins in _grouped(methods, lambda method: components(method.first.strategy)).values():
        keys = of_scenario | varying(settings[method] for method in twins)
        for method in twins:
            method.settings = written_out(method, keys)
    for namesakes in _grouped(methods, lambda method: method.name).values():
        keys = varying(settings[method] for method in namesakes)
        for method in namesakes:
            method.label = f"{method.name} {written_out(method, keys)}".strip()
