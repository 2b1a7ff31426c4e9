"""Study files."""

from pathlib import Path

import pytest
from support import REPOSITORY

from clbench.config.study import Block, read_study

STUDY = """
scenarios = "pdigits20"
strategies = ["finetune", "xdg+si"]
seeds = [0, 3]
tasks = 3

[set]
steps = 20
hidden = 80
si.c = [0.01, 1]
"""


def test_a_dry_run_lists_what_is_done(cli):
    Path("study.toml").write_bytes(b"\xef\xbb\xbf" + STUDY.replace("\n", "\r\n").encode())
    assert "6 runs, 0 done" in cli("run study.toml --dry-run").out
    assert not Path("results").exists()
    assert cli("run study.toml --seed 3 --set si.c=1").code == 0
    listing = cli("run study.toml --dry-run").out
    assert "6 runs, 2 done" in listing
    assert ["pdigits20", "xdg+si", "si.c=1.0", "3", "done"] in map(str.split, listing.splitlines())


def test_blocks_take_what_they_leave_out_from_the_top():
    Path("study.toml").write_text(
        f"{STUDY}[[runs]]\nstrategies = 'si'\n"
        f"[[runs]]\nstrategies = 'ewc'\nseeds = 1\nset = {{ steps = 7 }}"
    )
    specs = read_study(Path("study.toml"), Block())
    found = [(spec.strategy_name, spec.seed, spec.scenario.steps) for spec in specs]
    assert found == [("si", 0, 20), ("si", 3, 20)] * 2 + [("ewc", 0, 7)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("strategies", "stratgies", "Unknown key 'stratgies'. Did you mean 'strategies'?"),
        ("si.c =", "si.cc =", "Unknown setting 'si.cc'. Did you mean 'si.c'?"),
        ("[0.01, 1]", "[0.01, -1]", "si.c=-1"),
        ("[0.01, 1]", "[]", "si.c is empty"),
        ("[0, 3]", "'five'", "seeds: "),
        ("steps = 20", "steps = true", "steps=True"),
        ("tasks = 3", "tasks = 3\n[[runs]]\nseed = 1", "runs[1]: Unknown key 'seed'"),
        ("tasks = 3", "tasks 3", "line 5"),
    ],
)
def test_a_typo_is_reported_with_its_key(cli, old, new, message):
    Path("study.toml").write_text(STUDY.replace(old, new))
    ended = cli("run study.toml")
    assert ended.code == 2
    assert ended.err.startswith("Error: study.toml")
    assert message in ended.err


@pytest.mark.parametrize(
    "path", sorted(REPOSITORY.glob("examples/studies/*.toml")), ids=lambda p: p.name
)
def test_the_shipped_studies_resolve(path):
    assert len(read_study(path, Block())) > 1


def test_lists_and_tables_are_values_for_settings_that_take_them():
    Path("study.toml").write_text(
        "strategies = 'si'\n[[runs]]\nscenarios = 'minatar'\nset.titles = ['breakout', 'freeway']\n"
        "[[runs]]\nscenarios = 'avalanche'\nset.arguments = { n_experiences = 5 }"
    )
    games, benchmark = (spec.scenario for spec in read_study(Path("study.toml"), Block()))
    assert (games.titles, benchmark.arguments) == (("breakout", "freeway"), {"n_experiences": 5})


def test_the_command_line_selects_runs_and_a_block_must_know_its_settings(cli):
    Path("study.toml").write_text(STUDY)
    assert "2 runs" in cli("run study.toml --strategy finetune --dry-run").out
    assert "no run of that" in cli("run study.toml --strategy ewc").err
    Path("study.toml").write_text(f"{STUDY}[[runs]]\n[[runs]]\nstrategies = 'ewc'\nset.si.c = 1")
    assert "Unknown setting 'si.c'" in cli("run study.toml").err
