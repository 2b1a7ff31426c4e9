"""Which published numbers a result may be set beside."""

from collections.abc import Iterator
from contextlib import suppress

from clbench.config import plugins
from clbench.config.card import Card, Published, card_of, components
from clbench.config.spec import Resolver, Spec
from clbench.core.scenario import Scenario
from clbench.errors import ClbenchError
from clbench.results import Result


def differences(result: Result, expected: Spec, data: str | None) -> list[str]:
    """Return each way in which a run departs from a protocol, or from its data."""
    # A setting that is newer than the run was, in effect, at its default.
    stored = expected.config("protocol") | result.config
    found = [
        f"{key}={stored[key]}"
        for key, value in expected.config("protocol").items()
        if stored[key] != value
    ]
    if not found and data and result.record["data"] != data:
        found.append("other data")
    return found + list(result.record["departures"])


def is_run_of(result: Result, scenario: str, strategy: str) -> bool:
    return result.scenario == scenario and components(result.strategy) == components(strategy)


def installed_scenario(name: str) -> type[Scenario] | None:
    """Return a stored run's scenario, if it is here."""
    with suppress(ClbenchError):
        if plugins.is_trusted("scenario", name):
            return plugins.load("scenario", name)
    return None


def comparable(result: Result) -> Iterator[Published]:
    """Yield the rows that were published under this run's protocol, up to its length."""
    scenario = installed_scenario(result.scenario)
    card = card_of(scenario) if scenario else Card()
    for row in card.published:
        if is_run_of(result, result.scenario, row.strategy) and row.after_tasks <= result.visits:
            expected = Resolver(result.scenario, row.strategy).resolve(row.settings)
            if not differences(result, expected, card.data):
                yield row


def final_percent(result: Result) -> float | None:
    """Return the number that was published for this run's protocol and length."""
    rows = comparable(result)
    return next((row.percent for row in rows if row.after_tasks == result.visits), None)
