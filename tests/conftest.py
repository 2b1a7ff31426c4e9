import functools
import http.server
import os
import shlex
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from support import write_backbone, write_imagenet, write_omniglot

import clbench
from clbench.cli import main
from clbench.config import plugins
from clbench_scenarios.cognitive import reinforced, supervised
from clbench_scenarios.custom import benchmarks
from clbench_scenarios.imagenet.trunk import new_trunk

torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def mirror(tmp_path_factory):
    """A folder, and the loopback address that serves it."""
    folder = tmp_path_factory.mktemp("mirror")
    handler = functools.partial(QuietHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, mirror):
    """Work in an empty folder, on one thread, with downloads going to an empty mock."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("CLBENCH_MIRROR", f"{mirror[1]}/empty")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))


def real_data(name):
    folder = Path(os.environ.get("CLBENCH_DATA", ""))
    if not (folder / name).is_dir():
        (pytest.fail if os.environ.get("CLBENCH_REQUIRE_DATA") else pytest.skip)(
            f"{name} isn't in CLBENCH_DATA"
        )
    return folder


@pytest.fixture
def mnist_dir():
    return real_data("MNIST")


@pytest.fixture
def omniglot_dir():
    return real_data("omniglot-py")


@dataclass
class Ended:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run a `clbench` command line in this process."""

    def call(line):
        monkeypatch.setattr(sys, "argv", ["clbench", *shlex.split(line)])
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        capsys.readouterr()
        try:
            with pytest.raises(SystemExit) as stop:
                main()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return Ended(stop.value.code or 0, *capsys.readouterr())

    return call


@pytest.fixture
def run():
    """`clbench.run`, quiet and on the CPU, and tiny on `pdigits20`."""

    def call(strategy, scenario="pdigits20", settings=(), **options):
        tiny = {"steps": 20, "hidden": 80, "n_tasks": 4} if scenario == "pdigits20" else {}
        options = {"device": "cpu", "quiet": True} | options
        return clbench.run(scenario, strategy, settings=tiny | dict(settings), **options)

    return call


@pytest.fixture
def tiny(request, monkeypatch, tmp_path):
    """Return settings and a data folder with which a built-in scenario runs in moments."""

    def prepare(name):
        fields = plugins.load("scenario", name).__dataclass_fields__
        settings, data_dir = {key: 16 for key in ("hidden", "channels") if key in fields}, tmp_path
        noise = np.random.default_rng(0).integers(256, size=(2, 300, 3, 8, 8), dtype=np.uint8)
        splits = [(x, np.arange(300) % 20) for x in noise]
        if "mnist" in name:
            data_dir = request.getfixturevalue("mnist_dir")
        elif name == "omniglot50":
            write_omniglot(tmp_path)
        elif name == "imagenet32-split":
            write_imagenet(tmp_path / "imagenet32")
            torch.save(new_trunk().state_dict(), "trunk.pt")
            settings |= {"trunk_weights": "trunk.pt", "batch_size": 2}
        elif "cifar" in name and "data" not in fields:
            monkeypatch.setattr(benchmarks, "cifar", lambda _, n, on: splits[: 1 + (on == "test")])
            settings["network"] = "conv"
        elif "data" in fields:
            np.savez(
                "own.npz",
                x_train=noise[0],
                y_train=splits[0][1],
                x_test=noise[1],
                y_test=splits[1][1],
            )
            settings = {"data": "own.npz", "hidden": 16}
            if fields["backbone"].default:
                settings |= {"backbone": write_backbone(tmp_path / "vit"), "backbone_size": 16}
        elif "trials" in fields:
            for module in (supervised, reinforced):
                monkeypatch.setattr(module, "SCORED_TRIALS", 64)
        elif "unroll" in fields:
            pytest.importorskip("gymnasium")
            settings |= {"batch_size": 2, "unroll": 3, "episodes": 1, "time_limit": 4, "steps": 2}
        elif name == "avalanche":
            pytest.importorskip("avalanche")
            settings["setting"] = "domain"
            settings["benchmark"] = clbench.to_avalanche("pdigits20", settings={"n_tasks": 2})
        return settings, data_dir

    return prepare
