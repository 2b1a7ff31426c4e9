"""Describe the installed plugins."""

import inspect
from typing import Any

from clbench.config import plugins
from clbench.config.card import card_of
from clbench.config.spec import prefix_of
from clbench.core import settings
from clbench.core.scenario import Scenario
from clbench.errors import ClbenchError
from clbench.ui.tables import Table, pairs
from clbench.ui.terminal import show

_HEADINGS: dict[plugins.Kind, str] = {"scenario": "Scenarios", "strategy": "Strategies"}


def show_all() -> None:
    """Give each plugin one line, under its kind and its family or package."""
    for kind, heading in _HEADINGS.items():
        groups: dict[str, dict[str, str]] = {heading: {}}
        clashes = []
        for name in plugins.names(kind):
            family, _, member = name.partition(":")
            holder, *others = plugins.registered(kind)[family]
            origin = family if member else plugins.package(holder)
            group = heading if origin == "clbench" else f"{heading} from {origin}"
            groups.setdefault(group, {})[name] = _summary(kind, name)
            clashes += [
                f"{family} from {plugins.package(other)} is ignored: {plugins.package(holder)} has "
                f"that name. Use {other.value}."
                for other in others
            ]
        for group, summaries in groups.items():
            indent = max(map(len, summaries), default=0)
            show(group, *(f"  {name:{indent}}  {text}" for name, text in summaries.items()), "")
        if clashes:
            show(*dict.fromkeys(clashes), "")
    show("`clbench list NAME` gives a plugin's settings, and a scenario's tuned values.")


def show_plugin(name: str) -> None:
    for kind in plugins.kinds_of(name):
        _show_settings(name, plugins.load(kind, name))


def _show_settings(name: str, plugin: type) -> None:
    described = settings.options(plugin)
    rows = [
        {"setting": key, "default": str(value), "meaning": described[key.rpartition(".")[2]].help}
        for key, value in _defaults(name, plugin).items()
    ]
    show(f"{name}: {inspect.getdoc(plugin)}")
    if rows:
        show(*Table("Settings", rows, list(rows[0])).for_terminal())
    if issubclass(plugin, Scenario) and (entries := card_of(plugin).tuned):
        rows = [
            {
                "with": f"{entry.strategy} {pairs(entry.when)}",
                "values": pairs(entry.values),
                "tuned by": entry.source or "untuned",
            }
            for entry in entries
        ]
        show(*Table("Values per combination", rows, list(rows[0])).for_terminal())


def _summary(kind: plugins.Kind, name: str) -> str:
    try:
        return (inspect.getdoc(plugins.load(kind, name)) or "").partition("\n")[0]
    except ClbenchError as error:
        return f"Unavailable. {error}"


def _defaults(name: str, plugin: type) -> dict[str, Any]:
    prefix = "" if issubclass(plugin, Scenario) else f"{prefix_of(name)}."
    defaults = settings.defaults(plugin)
    return {prefix + key: defaults.get(key, "(required)") for key in settings.options(plugin)}
