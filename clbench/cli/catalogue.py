"""Describe the installed plugins."""

import inspect
import textwrap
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
    for kind, heading in _HEADINGS.items():
        show(heading)
        for name in plugins.names(kind):
            try:
                plugin = plugins.load(kind, name)
            except ClbenchError as error:
                show(f"  {name}: unavailable. {error}")
                continue
            show(f"  {name}: {_summary(plugin)}")
            if defaults := pairs(_defaults(name, plugin)):
                show(textwrap.indent(textwrap.fill(defaults, 74, break_on_hyphens=False), " " * 6))
        for name, (holder, *others) in plugins.registered(kind).items():
            for other in others:
                owner, loser = plugins.package(holder), plugins.package(other)
                show(f"  {name} from {loser} is ignored: {owner} has that name. Use {other.value}.")
        show("")
    show("`clbench list NAME` explains the settings, and gives a scenario's tuned values.")


def show_plugin(name: str) -> None:
    for kind in plugins.kinds_of(name):
        _show_settings(name, plugins.load(kind, name))


def _show_settings(name: str, plugin: type) -> None:
    described = settings.options(plugin)
    rows = [
        {"setting": key, "default": str(value), "meaning": described[key.rpartition(".")[2]].help}
        for key, value in _defaults(name, plugin).items()
    ]
    title = f"{name}: {inspect.getdoc(plugin)}"
    show(*Table(title, rows, ("setting", "default", "meaning")).for_terminal())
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


def _summary(plugin: type) -> str:
    return (inspect.getdoc(plugin) or "").partition("\n")[0]


def _defaults(name: str, plugin: type) -> dict[str, Any]:
    prefix = "" if issubclass(plugin, Scenario) else f"{prefix_of(name)}."
    defaults = settings.defaults(plugin)
    return {prefix + key: defaults.get(key, "(required)") for key in settings.options(plugin)}
