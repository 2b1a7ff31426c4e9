"""Which published numbers a result may be set beside."""

from collections.abc import Iterator

from clbench.config.card import Card, Published, card_of, components
from clbench.config.spec import Resolver, Spec
from clbench.config.stored import installed
from clbench.results import Result


def differences(result: Result, expected: Spec, data: str | None) -> list[str]:
    """Return each way in which a run departs from a protocol, or from its data.

    A stored run must be `completed` first, as a setting's neutral value needn't be its default.
    """
    protocol = expected.config("protocol")
    stored = protocol | result.config
    found = [f"{key}={stored[key]}" for key, value in protocol.items() if stored[key] != value]
    if not found and data and result.record["data"] != data:
        found.append("other data")
    return found + list(result.record["departures"])


def is_run_of(result: Result, scenario: str, strategy: str) -> bool:
    return result.scenario == scenario and components(result.strategy) == components(strategy)


def comparable(result: Result) -> Iterator[Published]:
    """Yield the rows that were published under this run's protocol, up to its length."""
    scenario = installed("scenario", result.scenario)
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
