"""`clbench report`: what shares a table, and what each format makes of it."""

import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from made_up import copy_of
from PIL import Image
from support import TINY

import clbench
from clbench.tools.report import figures
from clbench.tools.report.quantities import Quantity
from clbench.ui import terminal
from clbench.ui.progress import ConsoleProgress

AWKWARD = "=a_b & <i>c</i> $x$ [d] 100%| λ\x1b[2J"
OLD, NEW = "2026-01-01T00:00:00+00:00", "2026-06-01T00:00:00+00:00"


@pytest.fixture(scope="module")
def model_run(tmp_path_factory):
    settings = {"steps": 2, "hidden": 8, "n_tasks": 4}
    out = tmp_path_factory.mktemp("model")
    return clbench.run("pdigits20", "finetune", settings=settings, out=out, quiet=True)


@pytest.fixture
def store(model_run):
    """Store a made-up method, with a run for each seed's score."""

    def call(
        strategy, *scores, config=(), code="1", scenario_code="1", tasks=4, also=(), **changes
    ):
        sources = {"scenario": scenario_code, strategy: code} | dict(also)
        for seed, score in enumerate(scores):
            own = {"strategy": strategy, "seed": seed, "sources": sources, "date": NEW} | changes
            name = str(len(list(Path("results").glob("*"))))
            copy_of(model_run.first(tasks), name, score, config, **own)

    return call


def scores(**choices):
    """Return the tables of scores, without those of costs."""
    return [t for t in clbench.report("results", **choices).tables if "n" in t.headings]


def column(table, heading):
    return [row.get(heading, "") for row in table.rows]


def test_means_errors_and_paired_differences(cli):
    cli(f"run {TINY} --strategy finetune --seeds 3")
    cli(f"run {TINY} --strategy xdg+si --seeds 2")
    shutil.copytree("results/runs", "results/copy")
    ended = cli("report results --out report --baseline finetune")
    runs = clbench.load("results/runs")
    plain, gated = ([r.metrics["average_accuracy"] for r in own] for own in (runs[:3], runs[3:]))
    tidy = pd.read_csv("report/report.csv").set_index(["strategy", "quantity"])
    numbers = tidy[["mean", "standard_error", "n"]]
    for key, values in {
        ("finetune", "average_accuracy"): plain,
        ("xdg+si", "difference"): [gated[0] - plain[0], gated[1] - plain[1]],
    }.items():
        mean, error = statistics.mean(values), statistics.stdev(values) / len(values) ** 0.5
        assert numbers.loc[key].tolist() == pytest.approx([mean, error, len(values)])
        assert f"{100 * mean:.2f} ± {100 * error:.2f}" in ended.out
    assert tidy.loc[("xdg+si", "uses_task_ids"), "mean"] == 1
    assert tidy.loc[("finetune", "strategy_bytes"), "mean"] == 0
    assert Image.open("report/1-pdigits20-average.png").width == 3.25 * 300
    assert Path("report/1-pdigits20-matrix.pdf").exists()


def test_a_methods_optimiser_and_network_stand_beside_it(store):
    store("a", 0.9, config={"learning_rate": 0.1, "a.c": 1})
    store("a", 0.8, config={"learning_rate": 0.1, "a.c": 2})
    store("b", 0.7, config={"learning_rate": 0.2, "hidden": 9, "b.c": 3})
    (table,) = scores(baseline="b")
    assert column(table, "settings") == [
        "learning_rate=0.1 hidden=8 a.c=1",
        "learning_rate=0.1 hidden=8 a.c=2",
        "learning_rate=0.2 hidden=9",
    ]
    assert column(table, "vs b") == ["+20.00", "+10.00", ""]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"config": {"steps": 5}}, "steps"),
        ({"config": {"batch_size": 5}}, "batch_size"),
        ({"config": {"score_on": "validation"}}, "score_on"),
        ({"config": {"setting": "domain"}, "setting": "domain"}, "setting"),
        ({"data": "other"}, "data"),
        ({"setting_sources": {"n_tasks": "2"}}, "the content of n_tasks"),
        ({"scenario_code": "2", "date": OLD}, "the version of the scenario's code"),
        ({"numerics": 1, "scenario_code": "2"}, "the version of clbench's numerics"),
    ],
)
def test_another_problem_stands_apart_and_says_why(store, change, reason):
    store("a", 0.5)
    store("b", 0.9, **change)
    tables = scores(baseline="a")
    assert len({table.title for table in tables}) == 2
    assert all(f"as they differ in {reason}." in table.text() for table in tables)
    assert sum("Nothing is paired, as a has no run here" in t.text() for t in tables) == 1


def test_a_setting_that_is_newer_than_a_run_splits_nothing(store, model_run):
    store("a", 0.5)
    older = {key: value for key, value in model_run.config.items() if key != "output_bias"}
    protocol = [key for key in model_run.record["protocol"] if key in older]
    (run,) = clbench.load("results")
    run.record.update(config=older, protocol=protocol)
    copy_of(run, "older", 0.7, seed=1)
    assert [column(table, "average") for table in scores()] == [["60.00 ± 10.00"]]


def test_a_seed_that_went_on_stays_in_the_shorter_row(store):
    store("a", 0.5, 0.6, tasks=3)
    store("a", np.array([[0.1], [0.1], [0.7], [0.2]]), seed=2)
    shorter, longer = scores()
    assert (column(shorter, "n"), column(shorter, "average")) == (["3"], ["60.00 ± 5.77"])
    assert column(longer, "average") == ["20.00"]


def test_the_newest_version_is_the_default_however_the_others_scored(store):
    store("a", 0.5, code="2")
    store("a", 0.9, 0.9, code="1", date=OLD)
    store("b", 0.6)
    (table,) = scores(baseline="a")
    assert column(table, "vs a") == ["+10.00", ""]
    assert "Other versions of a are left out (2 runs)" in table.text()
    (table,) = scores(baseline="a", all_versions=True)
    assert column(table, "settings") == ["code=2026-01-01T00:00:00", "", "code=2026-06-01T00:00:00"]
    assert column(table, "vs a code=2026-06-01T00:00:00") == ["+40.00 (n=1)", "+10.00", ""]
    (table,) = scores(methods=["a code=2026-01 as old", "a as new"])
    assert column(table, "average") == ["90.00 ± 0.00", "50.00"]


def test_a_file_or_a_network_that_a_setting_names_has_versions_of_its_own(store):
    store("a", 0.9, config={"a.weights": "one.pt"}, setting_sources={"a.weights": "1"}, date=OLD)
    store("a", 0.8, config={"a.weights": "one.pt"}, setting_sources={"a.weights": "2"})
    store("a", 0.7, config={"a.weights": "two.pt"}, setting_sources={"a.weights": "3"}, date=OLD)
    store("b", 0.6)
    store("b", 0.5, seed=1, also={"earlier": "abc"})
    (table,) = scores()
    assert column(table, "average") == ["80.00", "70.00", "60.00", "50.00"]
    assert column(table, "settings") == ["a.weights=one.pt", "a.weights=two.pt", "", "begun_by=abc"]


def test_a_value_that_a_card_ships_for_a_method_stands_beside_it(store):
    store("a", 0.9, scenario="pmnist100", config={"standardise": True})
    store("b", 0.8, scenario="pmnist100")
    assert [column(t, "settings") for t in scores()] == [["standardise=True", "standardise=False"]]


def test_rows_and_columns_are_chosen_ordered_and_named(cli, store):
    falling = np.array([[0.9], [0.9], [0.9], [0.8]])
    store("x+y", 0.5, 0.7)
    store("mine:Z", falling, config={"Z.c": 0.001})
    store("mine:Z", 0.99, config={"Z.c": 2})
    store("joint", 1.0, sees_all_tasks=True)
    store("unwanted", 0.1)
    line = "--method 'y+x as Ours' --method 'Z Z.c=1e-3 as Zed' --method joint --spread sd"
    cli(f"report results --out report {line} --metric forgetting --metric average --baseline x+y")
    rows = Path("report/1-pdigits20-scores.tex").read_text().splitlines()
    assert rows[rows.index(r"\toprule") + 1 : rows.index(r"\bottomrule")] == [
        r"method & n & forgetting & average & vs Ours \\",
        r"\midrule",
        r"Ours & 2 & \textbf{0.00 $\pm$ 0.00} & 60.00 $\pm$ 14.14 &  \\",
        r"Zed & 1 & 10.00 & \textbf{80.00} & +30.00 \\",
        r"joint & 1 & 0.00 & 100.00 & +50.00 \\",
    ]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--method finetun", "Did you mean 'finetune'"),
        ("--baseline 'finetune steps=7'", "No run of finetune has steps=7"),
        ("--metric forgeting", "Did you mean 'forgetting'"),
        ("--spread var", "sd, se"),
        ("--width 800", "in inches"),
    ],
)
def test_a_wrong_choice_gets_one_line(cli, store, option, message):
    store("finetune", 0.5)
    ended = cli(f"report results {option}")
    assert (ended.code, ended.err.count("\n")) == (2, 1)
    assert message in ended.err


def test_figures_keep_each_methods_look_and_leave_unlearned_tasks_blank(store, monkeypatch):
    for strategy, score in {"a": 0.5, "b": 0.6, "c": 0.7}.items():
        store(strategy, score)
    store("c", 0.2, config={"steps": 3})
    store("b", 0.9, config={"steps": 3})
    drawn = []
    monkeypatch.setattr(figures, "rendered", lambda figure: drawn.append(figure) or {"png": b""})
    clbench.report("results")._repr_html_()
    looks = {
        (text.get_text(), line.get_color(), line.get_marker())
        for legend in (legend for figure in drawn for legend in figure.legends)
        for text, line in zip(legend.get_texts(), legend.legend_handles, strict=True)
    }
    assert [len(set(part)) for part in (looks, *zip(*looks, strict=True))] == [3] * 4
    assert not any(figure.get_suptitle() for figure in drawn)
    cells = drawn[1].axes[0].images[0].get_array()
    assert cells.mask.tolist() == (~np.tri(4, dtype=bool)).tolist()


def test_failed_foreign_and_damaged_runs_are_named_and_left_out(cli, store):
    store("a", 0.5, 0.6)
    store("a", 0.1, seed=2, tasks=1, status="failed", error="it diverged")
    Path("results/1/matrix.csv").write_text("after_task")
    Path("results/other").mkdir()
    Path("results/other/run.json").write_text('{"epoch": 3')
    ended = cli("report results")
    assert ended.code == 0
    for text in ("it diverged", "failed: 1 of a", "1/matrix.csv", "other/run.json"):
        assert text in ended.out
    with pytest.warns(UserWarning, match="is damaged"):
        frame = clbench.table("results")
    assert frame["status"].tolist() == ["finished", "failed"]
    assert (frame["average_accuracy"].mean(), frame["steps"].tolist()) == (0.5, [2, 2])


def test_a_narrow_terminal_never_breaks_a_number(cli, store, monkeypatch):
    store("a", 0.5, 0.7)
    store("b", 0.1, 0.2)
    monkeypatch.setattr(terminal, "width", lambda: 60)
    lines = cli("report results").out.splitlines()
    rows = [line for line in lines if line.startswith("b ") and "±" in line]
    assert (len(rows), "".join(rows).count(" ± ")) == (2, 6)
    assert max(map(len, rows)) <= 60


def test_the_files_are_written_though_nobody_reads_the_output(cli, store, monkeypatch):
    def closed(text):
        raise BrokenPipeError

    store("a", 0.5, tasks=1)
    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "write", closed)
        with pytest.raises(BrokenPipeError):
            cli("report results --out report")
    assert Path("report/report.html").exists()


@pytest.fixture
def awkward(cli, store):
    store(AWKWARD, 0.5, scenario="../<b>")
    return cli("report results --out report --titles")


def test_names_stay_text_in_every_format(awkward):
    spelt = AWKWARD.replace("\x1b", r"\x1b")
    assert spelt in awkward.out
    assert set(pd.read_csv("report/report.csv")["strategy"]) == {f"'{spelt}"}
    assert r"=a\_b \& \<i\>c\</i\> \$x\$ \[d\] 100%\|" in Path("report/report.md").read_text()
    assert r"=a\_b \& \textless{}i\textgreater{}c" in Path("report/report.tex").read_text()
    page = Path("report/report.html").read_text()
    assert "=a_b &amp; &lt;i&gt;c" in page
    assert "<b>," not in page
    pictures = len(list(Path("report").glob("*.png")))
    assert page.count("src=") == page.count('src="data:image/png') == pictures >= 3


def test_a_task_name_cant_command_the_terminal(capsys):
    ConsoleProgress().message("task 1/2 cat\x1b]0;title\x07")
    assert capsys.readouterr().err == "task 1/2 cat\\x1b]0;title\\x07\n"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no pdflatex")
def test_the_latex_compiles(awkward):
    document = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    document += r"\begin{document}\input{report/report}\end{document}"
    Path("paper.tex").write_text(document)
    subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], check=True, stdin=subprocess.DEVNULL
    )


def test_rounding_error_below_zero_has_no_sign():
    assert Quantity("", "", percent=True, sign=1).text(-1e-17) == "0.00"


def test_accuracy_is_drawn_against_all_that_a_method_keeps(store, monkeypatch):
    store("small", 0.8, 0.9, network_bytes=1000, strategy_bytes=0)
    store("large", 0.95, network_bytes=1000, strategy_bytes=64_000)
    store("opaque", 0.99, strategy_bytes=None)
    points = []

    def rendered(figure):
        points.extend(tuple(bars[0].get_xydata()[0]) for bars in figure.axes[0].containers)
        return {"png": b""}

    monkeypatch.setattr(figures, "FIGURES", {"size": figures.FIGURES["size"]})
    monkeypatch.setattr(figures, "rendered", rendered)
    clbench.report("results", out="report")
    np.testing.assert_allclose(sorted(points), [(1000, 85), (65_000, 95)])
    assert "unknown for opaque" in Path("report/report.html").read_text()
