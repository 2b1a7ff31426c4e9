"""What runs must share to stand in one table: the data, tasks, setting and budget, and the code
that poses them. The rest belongs to the method."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from clbench.config.card import card_of
from clbench.config.stored import installed
from clbench.core.scenario import Scenario
from clbench.core.settings import options
from clbench.results import Result
from clbench.tools.stored_runs import brought_in, version_name
from clbench.ui.tables import pairs

_IN_EVERY_TITLE = ("setting", "score_on")
_CONTENT = "the content of "
_REASONS = {
    "code": "the version of the scenario's code",
    "numerics": "the version of clbench's numerics",
}


@dataclass(frozen=True)
class Problem:
    runs: list[Result]
    particulars: str
    """What tells it from the scenario's other problems."""
    reasons: list[str]
    """The same, in words."""

    def title(self, visits: int) -> str:
        run = self.runs[0]
        words = [run.scenario, f"{visits} task{'s' * (visits != 1)}"]
        words += [f"{run.record['setting']}-incremental", f"{run.config['score_on']} data"]
        return ", ".join(filter(None, [*words, self.particulars]))


def problems(runs: Sequence[Result]) -> list[Problem]:
    tree: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    settings_of = cache(_method_settings)
    for run in runs:
        terms = _terms(run, settings_of(run.scenario))
        tree[run.scenario][json.dumps(terms, sort_keys=True)].append(run)
    return [problem for name in sorted(tree) for problem in _told_apart(tree[name])]


def _method_settings(name: str) -> set[str]:
    """Also a scenario's own setting is a method's to choose, if its card ships a value for one."""
    scenario: Any = installed("scenario", name) or Scenario
    shipped = {key for entry in card_of(scenario).tuned for key in entry.values}
    return {*scenario.method_settings, *(shipped - options(Scenario).keys())}


def _terms(run: Result, method_settings: set[str]) -> dict[str, Any]:
    record = run.record
    keys = [key for key in record["protocol"] if "." not in key and key not in method_settings]
    if run.config.get("epochs"):  # Then the batch size doesn't change how many examples are seen.
        keys = [key for key in keys if key != "batch_size"]
    made_by = {"code": record["sources"]["scenario"], "numerics": run.numerics}
    data = {"data": record["data"], "departures": record["departures"]}
    digests = {_CONTENT + key: text for key, text in brought_in(run).items() if key in keys}
    return {key: record["config"][key] for key in keys} | data | made_by | digests


def _told_apart(groups: dict[str, list[Result]]) -> Iterable[Problem]:
    terms = {key: json.loads(key) for key in sorted(groups)}
    differing = varying(terms.values())
    differing -= {"code", *(_CONTENT + key for key in differing)}
    # Each version of the numerics may digest the same code in another way.
    codes: dict[tuple[int, str], list[Result]] = defaultdict(list)
    for key, own in terms.items():
        codes[own["numerics"], own["code"]] += groups[key]
    if len(codes) > len({numerics for numerics, _ in codes}):
        differing.add("code")
    reasons = [_REASONS.get(key, key) for key in sorted(differing)]
    names = {version: version_name(runs) for version, runs in codes.items()}
    for key, own in terms.items():
        run = groups[key][0]
        own["code"] = names[own["numerics"], own["code"]]
        own["data"] = own["data"][:6]
        if path := run.config.get("data"):
            own["data"] = f"{path} ({own['data']})"
        own["departures"] = len(own["departures"])
        shown = {k: v for k, v in own.items() if k in differing and k not in _IN_EVERY_TITLE}
        yield Problem(groups[key], pairs(shown), reasons)


def varying(settings: Iterable[Mapping[str, Any]]) -> set[str]:
    """Return the keys that some lack, or that have several values."""
    values: dict[str, list[Any]] = defaultdict(list)
    count = 0
    for own in settings:
        count += 1
        for key, value in own.items():
            values[key].append(value)
    return {key for key, found in values.items() if found.count(found[0]) < count}
