"""Results change only together with the version of the numerics."""

import json

import golden
import pytest

import clbench
from clbench.core.numerics import NUMERICS

STORED = json.loads(golden.STORED.read_text())


@pytest.mark.parametrize("name", golden.RUNS)
def test_a_golden_run_has_its_stored_result(name):
    assert STORED["numerics"] == NUMERICS, "Store this version's results: python tests/golden.py"
    assert golden.matches(golden.result(name), STORED["runs"][name]), (
        "The core computes something else. If it should, raise NUMERICS in "
        "clbench/core/numerics.py, and run: python tests/golden.py"
    )


def test_a_changed_loss_is_stored_only_under_a_new_version(monkeypatch, tmp_path):
    usual = clbench.Classification.loss
    monkeypatch.setattr(
        clbench.Classification, "loss", lambda *a: clbench.Loss(usual(*a).value * 1.001)
    )
    monkeypatch.setattr(golden, "RUNS", dict(list(golden.RUNS.items())[:1]))
    monkeypatch.setattr(golden, "STORED", tmp_path / "golden.json")
    golden.STORED.write_text(json.dumps(STORED))
    with pytest.raises(SystemExit, match="raise NUMERICS"):
        golden.store()
    monkeypatch.setattr(golden, "NUMERICS", NUMERICS + 1)
    golden.store()
    assert json.loads(golden.STORED.read_text())["numerics"] == NUMERICS + 1
