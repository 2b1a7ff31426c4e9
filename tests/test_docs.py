"""The docs' commands run, and what they copy from the product is current."""

import re
import shutil
from pathlib import Path

import pytest
from support import REPOSITORY, learner_of, train

import clbench
from clbench.config import plugins
from clbench.config.card import Card
from clbench.config.study import Block, read_study
from clbench.config.toml_files import read_toml
from clbench.runs import checkpoint

DOCS = REPOSITORY / "docs"
STORED = REPOSITORY / "tests" / "stored"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_tutorial_runs_at_a_small_budget(cli):
    pytest.importorskip("optuna")
    for command in "".join(blocks("tutorial.md", "sh")).splitlines():
        small = " --set steps=5 --set n_tasks=2 --set hidden=40" * command.startswith(
            "clbench tune"
        )
        ended = cli(command.removeprefix("clbench ") + small)
        assert ended.code == 0, ended.err
    assert len(clbench.load("results/runs")) == 20
    assert Path("results/report/report.html").exists()
    assert Path("results/analysis/layers.pdf").exists()


def test_the_scoreboard_is_current_and_no_reference_run_misses(cli):
    assert cli(f"verify --from {REPOSITORY}/results/reference --markdown now.md").code == 0
    assert Path("now.md").read_text() == (DOCS / "scoreboard.md").read_text()


def test_the_sample_study_and_card_are_valid():
    Path("study.toml").write_text(blocks("running.md", "toml")[0])
    assert len(read_study(Path("study.toml"), Block())) == 2 * 5 * (1 + 2 + 2)
    Path("card.toml").write_text(blocks("extending.md", "toml")[0])
    assert read_toml(Path("card.toml"), Card).published[0].miss.percent == 94.9


def test_the_guide_quotes_the_example():
    source = (REPOSITORY / "examples/plugin/clbench_example/travel.py").read_text()
    assert blocks("extending.md", "python")[0] in source


def test_every_public_name_and_plugin_is_documented():
    reference, everything = (
        (DOCS / "api.md").read_text(),
        "".join(map(Path.read_text, DOCS.glob("*.md"))),
    )
    assert [name for name in clbench.__all__ if not re.search(rf"`{name}[`(]", reference)] == []
    names = [
        name.rpartition(":")[2] for kind in ("scenario", "strategy") for name in plugins.names(kind)
    ]
    assert [name for name in names if f"`{name}`" not in everything] == []


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_to_one_file_or_heading():
    for page in [*DOCS.glob("*.md"), *REPOSITORY.glob("*.md")]:
        for link in re.findall(r"\]\((?!http)([^)]+)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchors(target).count(anchor) == 1, f"{page.name}: {link}"


def test_the_readme_lists_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"](docs/{page.name})" not in readme] == []


def test_a_run_and_a_checkpoint_of_format_1_still_open(cli):
    (result,) = clbench.load(shutil.copytree(STORED / "format-1", "stored"))
    assert result.matrix.loc[2, ["task_1", "task_2"]].mean() == result.metrics["average_accuracy"]
    assert cli("report stored").code == 0
    learner = learner_of(result.strategy, settings=result.config)
    learner.restore(checkpoint.read(result.folder / checkpoint.NAME)[0])
    assert learner.scorer.score(learner.run.tasks[0])["accuracy"] == result.matrix.loc[2, "task_1"]
    train(learner, 1)
    assert learner.strategies["replay"].memory.stored["task"].bincount().tolist() == [10] * 3
