import pytest

import clbench


@pytest.mark.parametrize("name", ["travel", "steady", "shifted-digits"])
def test_it_keeps_the_contract(name):
    clbench.check(name)


def test_travel_gets_the_fast_engine_and_forgets_less(tmp_path):
    gated, held = (clbench.run("shifted-digits", s, out=tmp_path) for s in ("xdg", "xdg+travel"))
    assert held.record["engine"][-1]["choices"]["compaction"]["used"]
    assert held.metrics["forgetting"] < gated.metrics["forgetting"]
