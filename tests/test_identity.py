"""When two runs are the same."""

from dataclasses import dataclass

import clbench
from clbench.config.spec import Resolver
from clbench.config.stored import completed


@dataclass
class Later(clbench.Strategy):
    biases: str = clbench.option("trained", "", neutral="trained")
    sizes: tuple[int, ...] = clbench.option((1, 2), "", neutral=[1, 2])


@dataclass
class OtherDefault(Later):
    biases: str = "fixed"


@dataclass
class OtherHelp(Later):
    biases: str = clbench.option("fixed", "Other words.")


def test_a_setting_at_its_neutral_value_is_left_out_of_the_identity():
    def identifying(plugin, **given):
        given = {f"{plugin.__name__}.{key}": value for key, value in given.items()}
        found = Resolver("pdigits20", plugin).resolve(given).identifying()
        return {key.partition(".")[2]: value for key, value in found.items() if "." in key}

    assert identifying(Later) == {}
    assert identifying(Later, sizes=[3]) == {"sizes": [3]}
    for plugin in OtherDefault, OtherHelp:
        assert identifying(plugin) == {"biases": "fixed"}
        assert identifying(plugin, biases="trained") == {}


def test_a_stored_run_that_lacks_a_setting_had_its_neutral_value(run):
    result = run(OtherDefault, tasks=1)
    del result.record["config"]["OtherDefault.biases"]
    result.record["protocol"].remove("OtherDefault.biases")
    assert completed(result).config["OtherDefault.biases"] == "trained"
    assert "OtherDefault.biases" in completed(result).record["protocol"]
