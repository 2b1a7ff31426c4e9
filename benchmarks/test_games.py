"""Frames per second while training, on the real environments."""

import time

import pytest
from test_steps import learner_of

from clbench.runs.learner import Watcher


@pytest.mark.parametrize(("scenario", "steps"), [("atari6", 12), ("mazes8", 12), ("minatar", 200)])
def test_frames_per_second(scenario, steps, timed, figures):
    """The rate leaves out the first step, which opens the environments."""
    pytest.importorskip("gymnasium")
    learner, times = learner_of(scenario, "finetune", steps=steps), []

    class Clock(Watcher):
        def stepped(self, step):
            times.append(time.perf_counter())

    timed(f"{scenario}, a visit of {steps} steps", lambda: learner.learn(Clock()), rounds=1)
    frames = learner.run.tasks[0].frames_per_step * (steps - 1)
    figures[f"{scenario} frames per second"] = frames / (times[-1] - times[0])
