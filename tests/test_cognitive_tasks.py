"""The trials, judged by a solver that sees only the 68 input units."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from clbench_scenarios.cognitive.families import TASKS
from clbench_scenarios.cognitive.trials import Trials, tuning

FIXATE = 8
ANGLES = np.arange(32) * 2 * math.pi / 32
CURVES = np.stack(
    [4 * np.exp(-32 * (np.angle(np.exp(1j * (ANGLES - d * math.pi / 4))) / math.pi) ** 2)
     for d in range(8)]
)  # fmt: skip
DECODER = np.linalg.pinv(CURVES)


@dataclass
class Stimulus:
    on: int
    off: int
    location: int
    direction: int
    strength: float


def observe(inputs):
    """Return a trial's stimuli in order of onset, and when the cue goes off, in milliseconds."""
    stimuli = []
    for location in (0, 1):
        strengths = inputs[:, 32 * location : 32 * location + 32] @ DECODER
        for direction in np.flatnonzero(strengths.max(0) > 0.01):
            edges = np.flatnonzero(np.diff(strengths[:, direction] > 0.01, prepend=0, append=0))
            for on, off in edges.reshape(-1, 2):
                strength = strengths[on, direction]
                stimuli.append(Stimulus(20 * on, 20 * off, location, direction, strength))
    assert set(inputs[:, 64:].flat) <= {0, 4}
    return sorted(stimuli, key=lambda s: s.on), 20 * int(inputs[:, 64].sum() / 4)


def solve(name, stimuli, cue_off):
    answer, start = stimuli[-1].direction, cue_off
    if "RT" in name:
        start = stimuli[0].on
    elif name.endswith("DMS"):
        answer = answer if stimuli[0].direction == answer else None
    elif name.endswith("DMC"):
        answer = answer if (stimuli[0].direction < 4) == (answer < 4) else None
    elif "DM" in name:
        evidence = np.zeros(8)
        for s in stimuli:
            if "MultStim" in name or s.location == int(name[-1]) - 1:
                evidence[s.direction] += s.strength
        runner_up, best = np.sort(evidence)[-2:]
        assert best - runner_up > 0.19
        answer = evidence.argmax()
    target = np.full(100, FIXATE)
    if answer is not None:
        target[start // 20 :] = (answer + 4) % 8 if name.startswith("A") else answer
    return target


def trials(name, size=300):
    batch = TASKS[name](Trials(size, torch.Generator().manual_seed(0)))
    return [observe(inputs) for inputs in (batch.x @ tuning()).numpy()], batch


@pytest.mark.parametrize("name", TASKS)
def test_a_solver_recovers_the_target(name):
    observed, batch = trials(name)
    np.testing.assert_array_equal([solve(name, *trial) for trial in observed], batch.y)
    assert set(batch.y.unique().tolist()) == set(range(9))
    assert batch.mask.tolist() == [[False] * 10 + [True] * 90] * 300


@pytest.mark.parametrize("name", [name for name in TASKS if "Go" in name])
def test_go_timing(name):
    observed, _ = trials(name, 1000)
    stimuli = [only for (only,), _ in observed]
    cues = {cue for _, cue in observed}
    if "Dly" in name:
        assert ({(s.on, s.off) for s in stimuli}, cues) == ({(400, 700)}, {900, 1100, 1500})
    else:
        assert {(s.on, s.off) for s in stimuli} == {(on, 2000) for on in range(400, 1400, 20)}
        assert cues == ({2000} if "RT" in name else {1400})
    assert {(s.location, round(s.strength, 3)) for s in stimuli} == {(0, 1), (1, 1)}


@pytest.mark.parametrize("name", list(TASKS)[6:16])
def test_decision_timing_and_strengths(name):
    timings, differences, means, gaps = set(), set(), [], set()
    for stimuli, cue_off in trials(name)[0]:
        locations = {s.location for s in stimuli}
        assert locations == ({0, 1} if "Ctx" in name or "Mult" in name else {int(name[-1]) - 1})
        assert len({s.direction for s in stimuli}) == 2
        for location in locations:
            a, b = (s for s in stimuli if s.location == location)
            timings.add((a.on, a.off, b.on, b.off, cue_off))
            differences.add(round(abs(a.strength - b.strength) / 2, 3))
            means.append((a.strength + b.strength) / 2)
            gaps.add((a.direction - b.direction) % 8)
    if "Dly" in name:
        assert timings == {(400, 700, 700 + d, 1000 + d, 1000 + d) for d in (200, 400, 800)}
    else:
        assert timings == {(400, 400 + d, 400, 400 + d, 400 + d) for d in (200, 400, 800)}
    assert (differences, gaps) == ({0.1, 0.2, 0.4}, {2, 3, 4, 5, 6})
    assert (min(means), max(means)) == pytest.approx((0.8, 1.2), abs=0.01)


@pytest.mark.parametrize("name", list(TASKS)[16:])
def test_matching_timing_and_rate(name):
    timings = {(a.on, a.off, b.on, b.off, cue) for (a, b), cue in trials(name)[0]}
    assert timings == {(400, 700, 700 + d, 1000 + d, 1000 + d) for d in (200, 400, 800)}
    targets = TASKS[name](Trials(10_000, torch.Generator().manual_seed(1))).y
    assert (targets[:, -1] != FIXATE).float().mean() == pytest.approx(0.5, abs=0.015)
