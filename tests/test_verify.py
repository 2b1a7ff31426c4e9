"""`clbench verify`, on a small scenario that ships its own numbers, as a third party's would."""

import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from made_up import copy_of

import clbench
from clbench.config import plugins
from clbench.config.card import Published, card_of
from clbench.config.spec import Resolver
from clbench.tools.verify.verdict import judge
from clbench_strategies.si import SI

SCENARIO = """
from dataclasses import dataclass
from pathlib import Path
from clbench_scenarios.permuted.pdigits import PDigits20

@dataclass(frozen=True, kw_only=True)
class Paper(PDigits20):
    n_tasks: int = 8
    steps: int = 120
    hidden: int = 100
    learning_rate: float = 0.01
    card = Path(__file__).with_name("paper.toml")
"""
CARD = """
[[tuned]]
strategy = "si"
values = { "si.c" = 0.1 }

[[published]]
strategy = "xdg+si"
after_tasks = 8
percent = 83
tolerance = 4
reason = "seed noise"
source = "a <test> & its_table"
tier = "ci"

[[published]]
strategy = "finetune"
after_tasks = 8
percent = 40
tolerance = 15
reason = "seed noise"
source = "a test"
tier = "nightly"
hours = 0.5

[[drift]]
strategy = "xdg+si"
tasks = 8
tolerance = 2
reason = "seed noise"
"""
VERIFY = "verify --scenario paper:Paper --device cpu"
RUN = "run --scenario paper:Paper --strategy xdg+si --device cpu"


@pytest.fixture(autouse=True)
def paper():
    Path("paper.py").write_text(SCENARIO)
    Path("paper.toml").write_text(CARD)
    yield
    sys.modules.pop("paper", None)


def line_of(ended, strategy):
    return next(line for line in ended.out.splitlines() if line.split()[:1] == [strategy])


def test_a_tier_trains_its_rows_and_writes_markdown_and_junit(cli):
    ended = cli(f"{VERIFY} --markdown table.md --junit out/junit.xml")
    assert ended.code == 0
    assert "reproduced" in line_of(ended, "xdg+si")
    assert "not run     in the nightly tier" in line_of(ended, "finetune")
    page = Path("table.md").read_text()
    assert r"| reproduced |  | a \<test\> \& its\_table |" in page
    assert page.count("| clbench run") == 1
    assert "| clbench run --scenario paper:Paper --strategy finetune --tasks 8 | 0.5 |" in page
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["2", "0", "1"]
    assert not Path("results").exists()


def without_penalty(monkeypatch):
    monkeypatch.setattr(SI, "terms", lambda *_: [clbench.PathIntegral()])


def with_one_gate_for_all(monkeypatch):
    usual = clbench.FixedGates.__init__
    monkeypatch.setattr(
        clbench.FixedGates,
        "__init__",
        lambda self, live: usual(self, {k: t[torch.zeros(len(t)).long()] for k, t in live.items()}),
    )


@pytest.mark.parametrize("sabotage", [without_penalty, with_one_gate_for_all])
def test_a_broken_method_goes_red_and_drifts(cli, monkeypatch, sabotage):
    cli(f"{RUN} --out reference")
    assert cli(f"{VERIFY} --drift reference --strict").code == 0
    sabotage(monkeypatch)
    for check in ("--junit junit.xml", "--drift reference"):
        ended = cli(f"{VERIFY} {check}")
        assert ended.code == 1
        assert "below" in line_of(ended, "xdg+si")
    assert ElementTree.parse("junit.xml").find(".//failure") is not None


def test_stored_runs_are_judged_only_under_the_published_protocol(cli):
    cli(f"{RUN} --set steps=5")
    ended = cli(f"{VERIFY} --from results")
    assert ended.code == 1
    assert "changed protocol, such as steps=5" in ended.out
    assert "Nothing was compared" in ended.out
    cli(f"{RUN} --seeds 2")
    assert line_of(cli(f"{VERIFY} --from results"), "xdg+si").split()[-2:] == ["2", "reproduced"]
    assert [cli(f"{VERIFY} --from results {flag}").code for flag in ("", "--strict")] == [0, 1]
    cli(f"{RUN} --set si.c=0")
    ended = cli(f"{VERIFY} --from results --strategy si+xdg")
    assert (ended.code, ended.out.splitlines()[-1]) == (1, "1 reproduced, 1 below; 1 failing.")


def test_other_data_is_never_compared(cli):
    Path("paper.toml").write_text(f'data = "something else"\n{CARD}')
    assert "other data" in cli(VERIFY).out


def test_missing_data_reads_as_not_run(cli):
    ended = cli("verify --scenario split-mnist --data-dir nothing")
    assert ended.code == 1
    assert "MNIST is missing" in ended.out
    assert "0 failing. Nothing was compared." in ended.out


def test_the_date_decides_between_versions_and_their_seeds_are_never_pooled(cli):
    cli(f"{RUN} --seeds 2")
    for run in clbench.load("results"):
        copy_of(run, f"old{run.seed}", 0.1, date="2020-01-01T00:00:00+00:00", numerics=0)
    copy_of(run, "old2", 0.1, date="2020-01-01T00:00:00+00:00", numerics=0, seed=2)
    Path("results/foreign").mkdir()
    Path("results/foreign/run.json").write_text("{}")
    ended = cli(f"{VERIFY} --from results")
    assert line_of(ended, "xdg+si").split()[-2:] == ["2", "reproduced"]
    assert (ended.code, "foreign" in ended.out) == (0, True)
    assert cli(f"{VERIFY} --from results --strategy xdg+si --strict").code == 1


ROW = {"strategy": "si", "after_tasks": 1, "percent": 90, "source": "", "reason": ""}


@pytest.mark.parametrize(
    ("ours", "known", "expected"),
    [
        (90.9, None, ("reproduced", False)),
        (91.2, None, ("above", True)),
        (88.0, None, ("below", True)),
        (85.0, 85, ("below", False)),
        (87.0, 85, ("below", False)),
        (84.0, 85, ("below", True)),
        (92.0, 85, ("above", True)),
    ],
)
def test_a_miss_on_record_fails_only_if_it_gets_worse(ours, known, expected):
    row = Published(**ROW, tolerance=1, miss=known and {"percent": known, "cause": "why"})
    assert judge(row, [ours - 1, ours + 1])[:2] == expected


@pytest.mark.parametrize(
    ("spread", "percents", "expected"),
    [
        ({"sem": 0.99, "runs": 20, "seeds": 10}, [99], ("too few seeds", False, "it needs 10")),
        ({"sd": 1, "seeds": 3}, [50, 50], ("too few seeds", True, "it needs 3, and is below")),
        ({"sd": 4.6, "runs": 5}, [79], ("weak evidence", False, "anything from 75 to 100")),
        ({"sd": 4.6, "runs": 5}, [70], ("below", True, "")),
        ({"tolerance": 5}, [94], ("reproduced", False, "")),
    ],
)
def test_a_row_says_how_much_it_proves(spread, percents, expected):
    reading, fails, remark = judge(Published(**ROW, **spread), percents)
    assert (reading, fails, remark.removesuffix(" would pass")) == expected


def test_a_tolerance_follows_the_published_spread():
    assert Published(**ROW, sem=0.2, runs=20).tolerance_for(5) == pytest.approx(0.6 * 5**0.5)
    assert Published(**ROW, sem=0.02, runs=20).tolerance_for(5) == 0.3


def test_every_shipped_card_resolves():
    rows = 0
    for name in plugins.names("scenario"):
        card = card_of(plugins.load("scenario", name))
        for entry in card.tuned:
            Resolver(name, entry.strategy).resolve(entry.when)
        for row in card.published:
            Resolver(name, row.strategy).resolve(row.settings)
        rows += len(card.published)
    assert rows == 94
