"""Helpers for tests that look inside a run."""

import pickle
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from clbench.config.spec import Resolver
from clbench.engine import driver
from clbench.runs.execution import Execution
from clbench.runs.job import Job
from clbench.runs.learner import Learner, Watcher
from clbench.tools.check.probes import ProbeOnTransformer

REPOSITORY = Path(__file__).parent.parent
TINY = "--scenario pdigits20 --set steps=20 --set hidden=80 --set n_tasks=4 --device cpu"
CLOSE = {"rtol": 1e-7, "atol": 1e-9}
EXACT = {"steps": 6, "hidden": 80, "n_tasks": 4, "dropout": 0, "input_dropout": 0, "batch_size": 16}


CLOSED_FORM, ON_A_TRANSFORMER = ("ncm", "ranpac", "slda"), ("l2p", "lora")


def small_case(strategy):
    """Return a small scenario that a strategy runs on, and its settings."""
    settings = Resolver("pdigits20", strategy).small_settings()
    if strategy in (*ON_A_TRANSFORMER, "er-ace", "icarl"):
        return ProbeOnTransformer, settings | {"setting": "class", "steps": 6, "batch_size": 16}
    return "pdigits20", settings | ({"setting": "domain"} if strategy == "infer-task" else {})


def learner_of(
    strategy, scenario="pdigits20", settings=(), *, engine="auto", seed=0, stacked=False, **where
):
    """Return a learner in float64, and on `pdigits20` tiny and without dropout."""
    given = (EXACT if scenario == "pdigits20" else {}) | dict(settings)
    spec = Resolver(scenario, strategy).resolve(given, seed)
    execution = Execution.choose(engine=engine, **{"device": "cpu"} | where)
    execution = replace(execution, dtype=torch.float64, stacked=stacked)
    learner = Learner(spec, Job(spec, execution).curriculum, execution)
    if scenario == "cognitive20-rl":
        # An untrained policy always breaks fixation, so its reward would never vary.
        learner.run.model.network.readouts["output"].bias.data[-1] = 6
    return learner


class Recorder(Watcher):
    def __init__(self, pause_every=1):
        self.plans, self.traces, self.batches, self.pause_every = [], [], [], pause_every

    def planned(self, phase, plan):
        self.plans.append(plan)

    def phase_started(self, phase):
        self.batches.append([])

    def stepped(self, step):
        if "batch" in vars(step):
            self.batches[-1].append(step.batch)

    def phase_ended(self, phase, trace):
        self.traces.append(trace)


def train(learner, visits, pause_every=0):
    recorder = Recorder(pause_every)
    for _ in range(visits):
        learner.learn(recorder)
    return recorder


def train_together(learners, visits):
    recorder = Recorder(0)
    for _ in range(visits):
        for ended in driver.together([learner.learning(recorder) for learner in learners]):
            if isinstance(ended, Exception):
                raise ended
    return recorder


def weights(learner):
    return {name: p.detach().clone() for name, p in learner.run.model.named_parameters()}


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[k], other[k]) for k in one)


def start(line, **options):
    """Start `clbench` in a process of its own."""
    command = [sys.executable, "-m", "clbench", *line.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, **pipes | options)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return found


def write_omniglot(folder, alphabets=3, characters=3):
    """Write small made-up alphabets in torchvision's layout."""
    generator = np.random.default_rng(0)
    for alphabet in range(alphabets):
        half = "images_evaluation" if alphabet == 0 else "images_background"
        for character in range(characters + alphabet):
            own = folder / "omniglot-py" / half / f"Alphabet_{alphabet}" / f"character{character}"
            own.mkdir(parents=True)
            shape = generator.random((7, 7)) > 0.3
            for drawing in range(20):
                noisy = shape ^ (generator.random((7, 7)) > 0.9)
                Image.fromarray(noisy).resize((105, 105)).save(own / f"{drawing:02}.png")
    return folder


def write_imagenet(folder, pickled=False):
    """Write 20 classes of noise in one of ImageNet32's forms, and return the training pixels."""
    pixels = np.random.default_rng(0).integers(256, size=(11, 20, 3072), dtype=np.uint8)
    names = [f"train_data_batch_{number}" for number in range(1, 11)] + ["val_data"]
    folder = folder if pickled else folder / "Imagenet32_npz"
    folder.mkdir(parents=True)
    for name, data in zip(names, pixels, strict=True):
        content = {"data": data, "labels": list(range(1, 21)), "mean": data.mean(0)}
        if pickled:
            (folder / name).write_bytes(pickle.dumps(content, protocol=2))
        else:
            np.savez(folder / name, **content)
    return pixels[:10].reshape(200, 3072)


def write_backbone(folder):
    """Write a tiny untrained vision transformer as timm does, and return its folder's name."""
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), folder, safe_serialization=True)
    return str(folder)
