"""Which published numbers a result may be set beside."""

from collections.abc import Iterator
from contextlib import suppress

from clbench import plugins
from clbench.card import Card, Published, card_of
from clbench.errors import ClbenchError
from clbench.results import Result
from clbench.spec import Resolver, Spec, components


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


def card_for(scenario: str) -> Card:
    """Return the card of a stored run's scenario, or an empty one if that isn't installed."""
    with suppress(ClbenchError):
        if plugins.is_trusted("scenario", scenario):
            return card_of(plugins.load("scenario", scenario))
    return Card()


def comparable(result: Result) -> Iterator[Published]:
    """Yield the rows that were published under this run's protocol, up to its length."""
    card = card_for(result.scenario)
    for row in card.published:
        if is_run_of(result, result.scenario, row.strategy) and row.after_tasks <= result.visits:
            expected = Resolver(result.scenario, row.strategy).resolve(row.settings)
            if not differences(result, expected, card.data):
                yield row
