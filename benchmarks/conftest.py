"""Each benchmark times both sides in this one process, and the summary gives their ratios."""

import json
import platform
from pathlib import Path

import psutil
import pytest
import torch

from clbench.engine.cpu.process import tuned_process

FIGURES, SELECTED = {}, []

RATIOS = [
    # What is compared, the slower side, the faster side, and the target.
    ("xdg+si step against Avalanche's SI", "avalanche si", "xdg+si", ">= 30"),
    ("xdg+si step over its five dense products", "xdg+si", "five products", "<= 1.4"),
    ("dense si step against Avalanche's SI", "avalanche si", "si", ">= 5"),
    ("ewc task against Avalanche's online EWC", "avalanche ewc task", "ewc task", ">= 3"),
    ("cognitive20 step against a stock LSTM", "stock lstm", "cognitive20", ">= 7"),
    ("derpp step against a plain loop", "plain derpp", "derpp", ">= 2"),
    ("ten seeds of derpp over one", "derpp x10", "derpp x1", "<= 6"),
    ("gpm step against a plain loop", "stock gpm", "gpm", ">= 2"),
    ("step at task 1,000 over task 2", "task 1000", "task 2", "about 1"),
    ("step with ten times the data", "ten times the data", "own data", "about 1"),
    ("four small runs over one, by the command", "command x4", "command x1", "<= 2"),
    ("four small runs over one, from Python", "Python x4", "Python x1", "<= 2"),
    ("40 short runs over the same in one process", "short runs", "short runs, one job", "<= 1"),
    ("small step by default over one thread", "small step", "small step, one thread", "about 1"),
    ("small step against a plain loop", "plain small step", "small step", ">= 1"),
    ("small eager step against a plain loop", "plain small step", "small eager step", ">= 1"),
    ("scoring's share of 100 tasks", "scoring 100 tasks", "training and scoring", "< 0.08"),
    ("two processes at once over one", "two processes", "one process", "<= 2"),
]


def pytest_addoption(parser):
    parser.addoption("--figures", type=Path, help="Write the figures to this JSON file.")
    parser.addoption("--tiny-on-cpu", action="store_true", help="Try the GPU benchmarks' code.")


def pytest_collection_finish(session):
    if not session.config.option.collectonly:
        SELECTED.extend(item.nodeid for item in session.items)


def pytest_runtest_setup(item):
    possible = torch.cuda.is_available() or item.config.getoption("--tiny-on-cpu")
    if item.get_closest_marker("gpu") and not possible:
        pytest.skip("there is no CUDA device")


@pytest.fixture(autouse=True)
def same_process_settings():
    """The other side gets the allocator and denormal settings too, which only helps it."""
    with tuned_process():
        yield


@pytest.fixture
def timed(benchmark):
    """Time a function that takes `steps` steps, and note the median seconds per step."""

    def measure(name, function, steps=1, rounds=3, warmup_rounds=0):
        benchmark.name = name
        benchmark.pedantic(function, rounds=rounds, warmup_rounds=warmup_rounds)
        FIGURES[name] = benchmark.stats.stats.median / steps
        return FIGURES[name]

    return measure


@pytest.fixture
def figures():
    return FIGURES


def pytest_terminal_summary(terminalreporter, config):
    ratios = {
        f"{label} (target {target})": FIGURES[slow] / FIGURES[fast]
        for label, slow, fast, target in RATIOS
        if slow in FIGURES and fast in FIGURES
    }
    for family in (name.removesuffix(" step, alone") for name in FIGURES):
        for slow, fast in (("Avalanche", "alone"), ("alone", "stacked")):
            times = [FIGURES.get(f"{family} step, {side}") for side in (slow, fast)]
            if all(times):
                ratios[f"{family} step, {slow} over {fast}"] = times[0] / times[1]
    stats = terminalreporter.stats
    fine = {report.nodeid for kind in ("passed", "skipped") for report in stats.get(kind, ())}
    missed = [name for name in SELECTED if name not in fine]
    hardware = (
        f"{platform.machine()}, {psutil.cpu_count()} cores, {torch.get_num_threads()} threads"
    )
    hardware += f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    terminalreporter.section(f"figures on {hardware}; times are seconds")
    for name, value in (FIGURES | ratios).items():
        terminalreporter.line(f"{value:12.5g}  {name}")
    for name in missed:
        terminalreporter.line(f"{'missed':>12}  {name}")
    if path := config.getoption("--figures", None):
        tests = {kind: len(stats.get(kind, ())) for kind in ("passed", "failed", "skipped")}
        found = {"hardware": hardware, "torch": torch.__version__, "tests": tests, "missed": missed}
        path.write_text(json.dumps(found | FIGURES | ratios, indent=1) + "\n")
