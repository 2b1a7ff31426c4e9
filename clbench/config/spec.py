"""Resolve names and settings into the full description of one run."""

import copy
import json
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from clbench.config import plugins
from clbench.config.card import Tuned, card_of, components
from clbench.config.identity import Sources, recorded
from clbench.core import settings
from clbench.core.scenario import Scenario
from clbench.core.strategy import Strategy
from clbench.errors import ClbenchError, Refused, unknown

ScenarioLike = str | Scenario | type[Scenario]
StrategyLike = str | Strategy | type[Strategy] | Sequence[str | Strategy | type[Strategy]]

USERS_OWN = "set by the user"


@dataclass(frozen=True)
class Spec:
    """Everything that was asked of a run, with every default filled in."""

    scenario_name: str
    scenario: Scenario
    strategies: Mapping[str, Strategy]
    """In the order given, which only the label follows. They are copied, never trained."""
    seed: int = 0
    tasks: int | None = None
    tuning: str | None = None
    """Where this very combination's strengths come from, under this protocol; None if untuned."""
    folder: Path | None = None
    """A stored run that this one continues, whatever its identity."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False)
    """Stands in the identity for whatever can't be digested, so that such a run is never reused."""

    @property
    def strategy_name(self) -> str:
        return "+".join(self.strategies)

    @property
    def label(self) -> str:
        return f"{self.scenario_name} {self.strategy_name} seed {self.seed}"

    @property
    def key(self) -> tuple[str, frozenset[str], str]:
        """Equal for runs that differ only in their seed, their length or the order of names."""
        return self.scenario_name, frozenset(self.strategies), json.dumps(self.config())

    @property
    def untuned(self) -> bool:
        return bool(self.grids()) and not self.tuning

    def tuning_on(self, stream_length: int) -> str | None:
        """Shipped strengths are tuned for the whole stream, and a part of it may want others."""
        shortened = self.tasks is not None and self.tasks < stream_length
        return None if shortened and self.tuning != USERS_OWN else self.tuning

    def config(self, only: str | None = None) -> dict[str, Any]:
        """Return settings under their `--set` names: all, or the "identity" or "protocol" ones."""
        return {
            prefix + name: value
            for prefix, plugin in self._parts().items()
            for name, value in recorded(plugin).items()
            if only is None or getattr(settings.options(plugin)[name], only)
        }

    def neutrals(self) -> dict[str, Any]:
        """Return the value that each later setting had, in effect, before it was added."""
        return {
            prefix + name: value
            for prefix, plugin in self._parts().items()
            for name, value in settings.neutrals(plugin).items()
        }

    def identifying(self) -> dict[str, Any]:
        """Return the settings that tell this run from others."""
        neutrals = self.neutrals()
        return {
            key: value
            for key, value in self.config("identity").items()
            if key not in neutrals or neutrals[key] != value
        }

    def sources(self) -> Sources:
        found = Sources()
        labels = ["scenario", *sorted(self.strategies)]
        for label, (prefix, plugin) in zip(labels, self._parts().items(), strict=True):
            found.add(label, prefix, plugin)
        return found

    def grids(self) -> dict[str, tuple[Any, ...]]:
        """Return the values worth trying for each strength."""
        return {
            prefix + name: option.grid
            for prefix, plugin in self._parts().items()
            for name, option in settings.options(plugin).items()
            if option.grid
        }

    def _parts(self) -> dict[str, Any]:
        named = {f"{prefix_of(name)}.": self.strategies[name] for name in sorted(self.strategies)}
        return {"": self.scenario, **named}


def prefix_of(strategy: str) -> str:
    """Return what precedes the dot in a strategy's settings: `Class` for `module:Class`."""
    return strategy.rpartition(":")[2]


class Resolver:
    """A scenario with a combination of strategies, ready to take settings."""

    def __init__(self, scenario: ScenarioLike, strategy: StrategyLike) -> None:
        self.scenario_name, self.scenario = _named("scenario", scenario)
        named = [_named("strategy", part) for part in _parts(strategy)]
        self.strategies = dict(named)
        if len({prefix_of(name) for name, _ in named}) < len(named):
            raise ClbenchError(f"{'+'.join(name for name, _ in named)} names a strategy twice.")
        self.parts = {"": self.scenario} | {f"{prefix_of(n)}.": s for n, s in named}
        self.keys = {
            prefix + name: (prefix, name)
            for prefix, plugin in self.parts.items()
            for name in settings.options(plugin)
        }

    def key(self, given: str) -> str | None:
        """Return a setting's usual name, if this pair has it. `module:Class.c` is `Class.c`."""
        return prefix_of(given) if prefix_of(given) in self.keys else None

    def small_settings(self) -> dict[str, Any]:
        return {
            f"{prefix_of(name)}.{key}": value
            for name, strategy in self.strategies.items()
            for key, value in strategy.small_settings.items()
        }

    def resolve(self, given: Mapping[str, Any], seed: int = 0, tasks: int | None = None) -> Spec:
        """Apply, each over the last: class defaults, the scenario's tuned values, and `given`."""
        if seed < 0 or (tasks is not None and tasks < 1):
            raise ClbenchError("The seed must be at least 0, and the number of tasks at least 1.")
        asked = self.validated(given)
        start = {
            prefix + name: value
            for prefix, plugin in self.parts.items()
            for name, value in _starting_values(plugin).items()
        }
        for strategy in self.strategies.values():
            start |= {k: v for k, v in strategy.scenario_settings.items() if k in self.keys}
        entries = card_of(_class(self.scenario)).tuned_for(self.strategies, start | asked)
        tuned = self.validated({k: v for entry in entries for k, v in entry.values.items()})
        # An instance already says what its values are.
        tuned = {k: v for k, v in tuned.items() if isinstance(self.parts[self.keys[k][0]], type)}
        chosen = self.validated(start) | tuned | asked
        if missing := self.keys.keys() - chosen.keys():
            raise ClbenchError(f"{min(missing)} has no default. Give it with --set.")
        built = {
            prefix: _class(plugin)(**{n: chosen[prefix + n] for n in settings.options(plugin)})
            for prefix, plugin in self.parts.items()
        }
        strategies = {name: built[f"{prefix_of(name)}."] for name in self.strategies}
        spec = Spec(self.scenario_name, built[""], strategies, seed, tasks)
        _require_compatible(spec)
        return replace(spec, tuning=self._tuning(entries, chosen, asked))

    def _tuning(
        self, entries: Sequence[Tuned], chosen: Mapping[str, Any], asked: Mapping[str, Any]
    ) -> str | None:
        """Return the card's source only for the very protocol and strengths that it speaks of."""
        exact = [entry for entry in entries if components(entry.strategy) == set(self.strategies)]
        usual = {
            prefix + name: value
            for prefix, plugin in self.parts.items()
            for name, value in settings.defaults(_class(plugin)).items()
        }
        usual |= {key: value for entry in entries for key, value in entry.values.items()}
        usual |= exact[-1].when if exact else {}
        declared = {k: settings.options(self.parts[p])[name] for k, (p, name) in self.keys.items()}
        # Strengths are tuned on validation data in order to be used on test data.
        bearing = {k for k, own in declared.items() if own.protocol or own.grid} - {"score_on"}
        usual = self.validated({key: usual[key] for key in bearing & usual.keys()})
        changed = {key for key in bearing if chosen[key] != usual.get(key)}
        if exact and exact[-1].source and not changed:
            return exact[-1].source
        return USERS_OWN if any(declared[key].grid for key in {*changed, *asked}) else None

    def validated(self, given: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        for asked, value in given.items():
            if not (key := self.key(asked)):
                raise unknown("setting", asked, self.keys)
            prefix, name = self.keys[key]
            found[key] = settings.validate(_class(self.parts[prefix]), name, value, key)
        return found


def resolve_scenario(scenario: ScenarioLike, settings: Mapping[str, Any] | None = None) -> Scenario:
    """Return a scenario by name, with some settings changed."""
    return Resolver(scenario, []).resolve(settings or {}).scenario


def require_known(given: Iterable[str], known: Collection[str]) -> None:
    if strangers := [key for key in given if prefix_of(key) not in known]:
        raise unknown("setting", strangers[0], known)


def listed(things: Any) -> list[Any]:
    """Return one name or plugin, or several, as a list."""
    return list(things) if isinstance(things, list | tuple) else [things]


def combination_name(strategy: StrategyLike) -> str:
    """Return what `--strategy` would take."""
    if isinstance(strategy, str):
        return strategy
    return "+".join(_named("strategy", part)[0] for part in _parts(strategy))


def _parts(strategy: StrategyLike) -> list[Any]:
    if isinstance(strategy, str):
        return [part.strip() for part in strategy.split("+")]
    if isinstance(strategy, Sequence):
        return [part for item in strategy for part in _parts(item)]
    return [strategy]


def _named(kind: plugins.Kind, given: Any) -> tuple[str, Any]:
    plugin = plugins.load(kind, given) if isinstance(given, str) else given
    if isinstance(given, str) and plugins.is_family(kind, given.partition(":")[0]):
        return given, plugin
    name = (
        given
        if isinstance(given, str) and ":" not in given
        else plugins.name_of(kind, _class(plugin))
    )
    plugins.require_plugin(kind, _class(plugin), name)
    return name, plugin


def _class(plugin: Any) -> Any:
    return plugin if isinstance(plugin, type) else type(plugin)


def _starting_values(plugin: Any) -> dict[str, Any]:
    return settings.defaults(plugin) if isinstance(plugin, type) else settings.values(plugin)


def _require_compatible(spec: Spec) -> None:
    for hook in ("network", "phases", "infer_tasks"):
        owners = [name for name, strategy in spec.strategies.items() if strategy.overrides(hook)]
        if len(owners) > 1:
            raise Refused(f"{' and '.join(owners)} can't be combined: each defines `{hook}`.")
    inferred = any(strategy.overrides("infer_tasks") for strategy in spec.strategies.values())
    for name, strategy in spec.strategies.items():
        if strategy.overrides("learn") and len(spec.strategies) > 1:
            raise Refused(f"{name} can't be combined: it brings its own training loop.")
        if strategy.needs_task_ids and spec.scenario.setting != "task" and not inferred:
            raise Refused(
                f"{name} needs task ids at test time, and {spec.scenario_name} gives none in the "
                f"{spec.scenario.setting}-incremental setting. Try --set setting=task, or add a "
                "strategy that infers the task."
            )


def fresh_strategies(spec: Spec) -> dict[str, Strategy]:
    """Return untrained strategies. They are in name order, which makes a+b equal b+a."""
    return {name: copy.deepcopy(spec.strategies[name]) for name in sorted(spec.strategies)}
