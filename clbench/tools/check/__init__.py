"""`clbench check`: test a plugin against what the harness relies on."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clbench.config import plugins
from clbench.config.spec import Resolver, ScenarioLike, StrategyLike
from clbench.core.scenario import Scenario
from clbench.errors import Refused
from clbench.runs.execution import Execution
from clbench.tools.check import rules
from clbench.tools.check.probes import PROBES, Bare, ProbeScenario
from clbench.tools.check.trial import Skipped, Subject

_TINY = {"steps": 6, "batch_size": 16}


@dataclass(frozen=True)
class Finding:
    rule: str
    problem: str | None = None
    """What is wrong and how to mend it, if the rule is broken."""
    skipped: str | None = None


def examine(
    plugin: ScenarioLike | StrategyLike,
    settings: Mapping[str, Any] | None = None,
    scenario: ScenarioLike | None = None,
    data_dir: str | Path | None = None,
) -> list[Finding]:
    """Apply every rule. A strategy runs on `scenario`, or else on a small generated one."""
    is_scenario = _is_scenario(plugin, settings or {})
    under: Any = plugin if is_scenario else scenario or ProbeScenario
    tested: Any = Bare if is_scenario else plugin
    resolver = Resolver(under, tested)
    given = _TINY | resolver.small_settings() | dict(settings or {})
    execution = Execution.choose(data_dir=data_dir, device="cpu")
    resolver.resolve(given)
    subjects = [Subject(under, tested, given, execution)]
    if under is ProbeScenario:
        without_ids = given | {"setting": "class"}
        subjects += [Subject(probe, tested, without_ids, execution) for probe in PROBES]
    subject = _first_accepted(subjects)
    findings = []
    for name, rule in (rules.FOR_SCENARIOS if is_scenario else rules.FOR_STRATEGIES).items():
        try:
            findings.append(Finding(name, rule(subject)))
        except Skipped as reason:
            findings.append(Finding(name, skipped=str(reason)))
        except Exception:
            problem = (
                f"it raised an error. Mend the code that this names:\n{traceback.format_exc()}"
            )
            findings.append(Finding(name, problem))
    return findings


def _first_accepted(subjects: list[Subject]) -> Subject:
    refusals = []
    for subject in subjects:
        try:
            subject.baseline()
            return subject
        except Refused as refusal:
            refusals.append(refusal)
    raise refusals[0]


def check(
    plugin: ScenarioLike | StrategyLike,
    *,
    settings: Mapping[str, Any] | None = None,
    scenario: ScenarioLike | None = None,
    data_dir: str | Path | None = None,
) -> None:
    """Raise AssertionError, with how to mend each fault, if a plugin breaks the contract."""
    findings = examine(plugin, settings, scenario, data_dir)
    if problems := [f"{found.rule}: {found.problem}" for found in findings if found.problem]:
        raise AssertionError("\n".join(problems))


def _is_scenario(plugin: Any, settings: Mapping[str, Any]) -> bool:
    if isinstance(plugin, str):
        kinds = ["strategy"] if "+" in plugin else plugins.kinds_of(plugin)
        # A name that both kinds use is the scenario's if a setting is, as with `data=PATH`.
        return "strategy" not in kinds or (len(kinds) == 2 and any("." not in k for k in settings))
    return isinstance(plugin, Scenario) or (
        isinstance(plugin, type) and issubclass(plugin, Scenario)
    )
