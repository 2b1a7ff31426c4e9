"""The trials, judged by a solver that sees only the 68 input units."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch

from clbench_scenarios.cognitive.families import TASKS
from clbench_scenarios.cognitive.trials import Trials, tuning

FIXATE = 8
ANGLES = np.arange(32) * 2 * math.pi / 32

pytestmark = pytest.mark.parametrize("source", ["code", "paper"])


def curve(direction):
    apart = np.angle(np.exp(1j * (ANGLES - direction * math.pi / 4)))
    return 4 * np.exp(-32 * (apart / math.pi) ** 2)


CURVES = np.stack([curve(direction) for direction in range(8)])
DECODER = np.linalg.pinv(CURVES)


@dataclass
class Stimulus:
    on: int
    off: int
    location: int
    direction: float
    strength: float


def decode(activity):
    """Return the (direction, strength) of each motion: some of the eight, or any one."""
    strengths = activity @ DECODER
    if abs(strengths @ CURVES - activity).max() < 1e-4:
        return [(direction, strengths[direction]) for direction in np.flatnonzero(strengths > 0.01)]
    direction = np.angle(activity @ np.exp(1j * ANGLES)) * 4 / math.pi % 8
    strength = activity.sum() / curve(direction).sum()
    assert abs(strength * curve(direction) - activity).max() < 1e-4
    return [(direction, strength)]


def observe(inputs):
    """Return a trial's stimuli in order of onset, and when the cue goes off, in milliseconds."""
    stimuli = []
    for location in (0, 1):
        units = inputs[:, 32 * location : 32 * location + 32]
        for on, off in np.flatnonzero(np.diff(units.any(1), prepend=0, append=0)).reshape(-1, 2):
            assert (units[on:off] == units[on]).all()
            stimuli += [Stimulus(20 * on, 20 * off, location, *seen) for seen in decode(units[on])]
    assert ((inputs[:, 64:] == 0) | (inputs[:, 64:] == 4)).all()
    return sorted(stimuli, key=lambda s: s.on), 20 * int(inputs[:, 64].sum() / 4)


def evidence_for(name, stimuli):
    evidence = np.zeros(8)
    for s in stimuli:
        if "MultStim" in name or s.location == int(name[-1]) - 1:
            evidence[round(s.direction) % 8] += s.strength
    return evidence


def is_tied(name, stimuli):
    runner_up, best = np.sort(evidence_for(name, stimuli))[-2:]
    return best - runner_up < 0.19


def solve(name, source, stimuli, cue_off):
    first, last, anti = stimuli[0].direction, stimuli[-1].direction, name.startswith("A")
    answer = (last + 4) % 8 if anti else last
    if name.endswith(("DMS", "DMC")):
        match = first == last if name.endswith("DMS") else (first < 4) == (last < 4)
        if source == "code":
            match, answer = (not match, last) if anti else (match, first)
        answer = answer if match else FIXATE
    elif "DM" in name:
        answer = round(last) % 8 if is_tied(name, stimuli) else evidence_for(name, stimuli).argmax()
    target = np.full(100, FIXATE)
    target[(stimuli[0].on if "RT" in name else cue_off) // 20 :] = answer
    return target


@cache
def trials(name, source, size=300):
    batch = TASKS[name](Trials(size, torch.Generator().manual_seed(0), source))
    return [observe(inputs) for inputs in (batch.x @ tuning(source)).numpy()], batch


@pytest.mark.parametrize("name", TASKS)
def test_a_solver_recovers_the_target(name, source):
    observed, batch = trials(name, source)
    for (stimuli, cue_off), target in zip(observed, batch.y.numpy(), strict=True):
        if name == "MultStim DM" and is_tied(name, stimuli):
            assert target[-1] in {s.direction for s in stimuli}
        else:
            assert (solve(name, source, stimuli, cue_off) == target).all()
    assert set(batch.y.unique().tolist()) == set(range(9))
    assert batch.mask.tolist() == [[False] * 10 + [True] * 90] * 300


@pytest.mark.parametrize("name", ["MultStim DM", "MultStim Dly DM"])
def test_the_locations_cancel_in_a_sixth_of_the_codes_trials(name, source):
    share = np.mean([is_tied(name, stimuli) for stimuli, _ in trials(name, source)[0]])
    assert share == (pytest.approx(1 / 6, abs=0.06) if source == "code" else 0)


@pytest.mark.parametrize("name", [name for name in TASKS if "Go" in name])
def test_go_timing(name, source):
    observed, _ = trials(name, source, 600)
    stimuli = [only for (only,), _ in observed]
    cues = {cue for _, cue in observed}
    if "Dly" in name:
        assert ({(s.on, s.off) for s in stimuli}, cues) == ({(400, 700)}, {900, 1100, 1500})
    else:
        off = 1980 if source == "code" else 2000
        assert {(s.on, s.off) for s in stimuli} == {(on, off) for on in range(400, 1400, 20)}
        assert cues == ({2000} if "RT" in name else {1400})
    assert {(s.location, round(s.strength, 3)) for s in stimuli} == {(0, 1), (1, 1)}


@pytest.mark.parametrize("name", list(TASKS)[6:16])
def test_decision_timing_and_strengths(name, source):
    timings, differences, means, gaps = set(), set(), [], set()
    for stimuli, cue_off in trials(name, source)[0]:
        locations = {s.location for s in stimuli}
        assert locations == ({0, 1} if "Ctx" in name or "Mult" in name else {int(name[-1]) - 1})
        for location in locations:
            a, b = (s for s in stimuli if s.location == location)
            timings.add((a.on, a.off, b.on, b.off, cue_off))
            differences.add(round(float(abs(a.strength - b.strength)) / 2, 3))
            means.append((a.strength + b.strength) / 2)
            gaps.add((b.direction - a.direction) % 8)
        assert np.mean([s.strength for s in stimuli]) == pytest.approx(means[-1], abs=1e-4)
    if "Dly" in name:
        assert timings == {(400, 700, 700 + d, 1000 + d, 1000 + d) for d in (200, 400, 800)}
    else:
        assert timings == {(400, 400 + d, 400, 400 + d, 400 + d) for d in (200, 400, 800)}
    assert differences == {0.1, 0.2, 0.4}
    if "Dly" in name and source == "code":
        assert len(gaps) > 250
        assert (min(gaps), max(gaps)) == pytest.approx((2, 6), abs=0.1)
    else:
        assert gaps == {2, 3, 4, 5, 6}
    assert (min(means), max(means)) == pytest.approx((0.8, 1.2), abs=0.01)


@pytest.mark.parametrize("name", list(TASKS)[16:])
def test_matching_timing_and_rate(name, source):
    observed, _ = trials(name, source)
    assert {(a.location, b.location) for (a, b), _ in observed} == {(0, 0), (1, 1)}
    timings = {(a.on, a.off, b.on, b.off, cue) for (a, b), cue in observed}
    assert timings == {(400, 700, 700 + d, 1000 + d, 1000 + d) for d in (200, 400, 800)}
    targets = TASKS[name](Trials(4000, torch.Generator().manual_seed(1), source)).y
    assert (targets[:, -1] != FIXATE).float().mean() == pytest.approx(0.5, abs=0.025)


def test_the_codes_simultaneous_directions_have_four_offsets(source):
    """A tie goes to the second direction, and so shows which one that is."""
    observed, batch = trials("MultStim DM", source)
    offsets = {
        (answer - s.direction) % 8
        for (stimuli, _), answer in zip(observed, batch.y[:, -1].tolist(), strict=True)
        for s in stimuli
        if s.direction != answer and is_tied("MultStim DM", stimuli)
    }
    assert offsets == ({2, 3, 4, 5} if source == "code" else set())
