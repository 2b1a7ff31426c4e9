"""Read a stored run's settings in today's terms."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from clbench.config import plugins
from clbench.config.card import components
from clbench.config.identity import Sources
from clbench.config.spec import Spec, prefix_of
from clbench.core import settings
from clbench.core.numerics import NUMERICS
from clbench.errors import ClbenchError
from clbench.results import Result


def installed(kind: plugins.Kind, name: str) -> type | None:
    """Return a stored run's plugin, if it is here. A file never chooses a module to import."""
    with suppress(ClbenchError):
        if plugins.is_trusted(kind, name):
            plugin: type = plugins.load(kind, name)
            return plugin
    return None


def completed(result: Result, parts: Mapping[str, Any] | None = None) -> Result:
    """Give a run the settings that were added after it, at the neutral values that it had.

    `parts` are its plugins by their settings' prefix, if they are already at hand.
    """
    config, protocol = result.config, set(result.record["protocol"])
    parts = parts or {"": installed("scenario", result.scenario)} | {
        f"{prefix_of(name)}.": installed("strategy", name) for name in components(result.strategy)
    }
    unhashed = set(result.record.get("unhashed", ()))
    for prefix, plugin in parts.items():
        for name, value in settings.neutrals(plugin).items() if plugin else ():
            if (key := prefix + name) not in config:
                config[key], declared = value, settings.options(plugin)[name]
                protocol |= {key} if declared.protocol else set()
                unhashed |= set() if declared.identity else {key}
    if config == result.config:
        return result
    added = {"config": config, "protocol": sorted(protocol), "unhashed": sorted(unhashed)}
    return replace(result, record=result.record | added)


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif isinstance(value, str):
        yield value


def objects_in(config: Mapping[str, Any]) -> set[str]:
    """Return the settings that held Python objects, of which a record has only the names."""
    return {k for k in config if any(t[:1] + t[-1:] == "<>" for t in texts_in(config[k]))}


def changed_settings(result: Result, config: Mapping[str, Any]) -> list[str]:
    """Say where a stored run's settings differ from these."""
    stored = (result if config.keys() <= result.config.keys() else completed(result)).config
    return [
        f"{key} was {stored[key]}" if key in stored else f"it had no {key}"
        for key, value in config.items()
        if key not in stored or stored[key] != value
    ]


def changed_code(result: Result, spec: Spec, sources: Sources) -> list[str]:
    """Say what else would give a stored run another identity today."""
    if result.numerics != NUMERICS:
        return [f"another version of clbench made it (numerics {result.numerics}, now {NUMERICS})"]
    code, behind = result.record["sources"], result.record.get("setting_sources", {})
    found = [
        f"the code of {spec.scenario_name if name == 'scenario' else name} has changed, or "
        "something that it refers to"
        for name, digest in sources.code.items()
        if code.get(name) != digest
    ]
    keys = behind.keys() | sources.of_settings.keys()
    if changed := sorted(key for key in keys if behind.get(key) != sources.of_settings.get(key)):
        then, now = result.config, spec.config()
        found += [
            f"the file or code behind {key} has changed"
            for key in changed
            if then.get(key) == now.get(key)
        ]
    return found + [f"{name} can't be digested" for name in sources.undigested]
