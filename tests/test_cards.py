"""A card's values count as tuned only where they were, and a typo in it is an error."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from clbench import ClbenchError
from clbench.config.spec import Resolver
from clbench_scenarios.permuted.pdigits import PDigits20


def with_card(text):
    Path("card.toml").write_text(f'[[tuned]]\nvalues = {{ "si.c" = 7 }}\nsource = "us"\n{text}')

    @dataclass(frozen=True, kw_only=True)
    class Own(PDigits20):
        card = Path("card.toml")

    return Own


@pytest.mark.parametrize(
    ("given", "tasks", "tuning"),
    [
        ({}, None, "us"),
        ({"score_on": "validation", "curve_every": 5, "si.c": 7}, 20, "us"),
        ({}, 19, None),
        ({"n_tasks": 19}, None, None),
        ({"steps": 5}, None, None),
        ({"learning_rate": 0.5}, None, None),
        ({"si.c": 1}, 3, "set by the user"),
        ({"si.c": 7, "steps": 5}, None, "set by the user"),
    ],
)
def test_tuned_means_for_this_protocol_and_length(given, tasks, tuning):
    spec = Resolver(with_card('strategy = "si"'), "si").resolve(given, tasks=tasks)
    assert spec.tuning_on(spec.scenario.n_tasks) == tuning


def test_an_entry_speaks_for_the_protocol_that_it_names():
    pair = Resolver(with_card('strategy = "si"\nwhen = { steps = "5" }'), "si")
    assert (spec := pair.resolve({"steps": 5})).tuning == "us"
    assert spec.config()["si.c"] == 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('strategy = "xgd+si"', "Did you mean 'xdg'"),
        ('strategy = "test_cards:Absent"', "Unknown class"),
        ('strategy = "si"\nwhen = { step = 5 }', "Did you mean 'steps'"),
        ('strategy = "si"\nwhen = { setting = "tsak" }', "setting=tsak"),
        ('strategy = "si"\nwhen = { "si.dampnig" = 1 }', "Did you mean 'damping'"),
        ('strategy = "si"\nwhen = { "xdg.gated" = 0.5 }', "si has no xdg"),
    ],
)
def test_a_typo_is_an_error(text, message):
    with pytest.raises(ClbenchError, match=f"card.toml: .*{message}"):
        Resolver(with_card(text), "si").resolve({})
