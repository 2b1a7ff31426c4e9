"""Train what a verification needs, each run once."""

from collections.abc import Mapping, Sequence
from typing import Any

from clbench.config.spec import Resolver, Spec, prefix_of
from clbench.errors import MissingData
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.launch import launch
from clbench.runs.launch.grid import Outcome


def key_of(spec: Spec) -> object:
    return spec.key, spec.seed


def train(
    specs: Sequence[Spec], given: Mapping[str, Any], choices: dict[str, Any], jobs: int | None
) -> tuple[dict[object, Outcome], dict[object, str]]:
    """Return outcomes, and the reasons for not running, both by `key_of` the spec asked for."""
    longest: dict[object, Spec] = {}
    for spec in sorted(specs, key=lambda spec: spec.tasks or 0):
        longest[key_of(spec)] = spec
    runnable, skipped = {}, {}
    # The longest first, so that parallel jobs end together.
    for key, spec in sorted(longest.items(), key=lambda item: -_size(item[1])):
        resolver = Resolver(spec.scenario_name, spec.strategy_name)
        changes = {prefix_of(name): value for name, value in given.items() if resolver.key(name)}
        changed = spec
        if changes:
            changed = resolver.resolve(spec.config() | changes, spec.seed, spec.tasks)
        try:
            Job(changed, Execution.choose(**choices))
        except MissingData as error:
            skipped[key] = str(error)
        else:
            runnable[key] = changed
    outcomes = launch(list(runnable.values()), choices, jobs)
    return dict(zip(runnable, outcomes, strict=True)), skipped


def _size(spec: Spec) -> int:
    return (spec.tasks or 1) * spec.scenario.steps * spec.scenario.batch_size
