"""Read a stored run's settings in today's terms."""

from contextlib import suppress
from dataclasses import replace

from clbench.config import plugins
from clbench.config.card import components
from clbench.config.spec import prefix_of
from clbench.core import settings
from clbench.errors import ClbenchError
from clbench.results import Result


def installed(kind: plugins.Kind, name: str) -> type | None:
    """Return a stored run's plugin, if it is here. A file never chooses a module to import."""
    with suppress(ClbenchError):
        if plugins.is_trusted(kind, name):
            plugin: type = plugins.load(kind, name)
            return plugin
    return None


def completed(result: Result) -> Result:
    """Give a run the settings that were added after it, at the neutral values that it had."""
    config, protocol = result.config, set(result.record["protocol"])
    parts = {"": installed("scenario", result.scenario)}
    parts |= {f"{prefix_of(n)}.": installed("strategy", n) for n in components(result.strategy)}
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
