"""What every cognitive task is made of: a timeline, motion stimuli, a fixation cue and a response.

Times are in milliseconds, and directions in eighths of a turn. Each value is a tensor with one
entry per trial, or one number for all.
"""

import math
from functools import cache
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from clbench import Batch

STEP_MS = 20
TRIAL_MS = 2000
UNSCORED_MS = 200
DIRECTIONS = 8
LOCATIONS = 2
FIXATE = DIRECTIONS
"""The action that withholds a response. Actions below it are directions."""
NEVER = TRIAL_MS

_MOTION_UNITS = 32
_FIXATION_UNITS = 4
_PEAK = 4.0
_TUNING_WIDTH = math.pi / 8

Value = Tensor | int
Source = Literal["code", "paper"]
"""Whose trials: those of the authors' code, or those that their paper describes."""


def _motion(direction: Tensor) -> Tensor:
    """Return one location's activity, as (directions, units), with a peak of one."""
    preferred = torch.arange(_MOTION_UNITS, device=direction.device) / _MOTION_UNITS
    turns = direction[:, None] / DIRECTIONS - preferred
    angle = 2 * math.pi * (turns - turns.round())
    return torch.exp(-0.5 * (angle / _TUNING_WIDTH) ** 2)


def tuning(source: Source) -> Tensor:
    """Return the matrix from a trial's features to the 68 input units' activity.

    Each location's features are its units' activity or, as the paper's trials have only eight
    directions, the strength of each of those. The last feature is the fixation cue.
    """
    motion = _motion(torch.arange(DIRECTIONS)) if source == "paper" else torch.eye(_MOTION_UNITS)
    return _PEAK * torch.block_diag(*[motion] * LOCATIONS, torch.ones(1, _FIXATION_UNITS))


@cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Copying to a GPU makes the host wait, so each table goes there once."""
    return torch.tensor(values, device=device)


def opposite(direction: Tensor) -> Tensor:
    return (direction + DIRECTIONS // 2) % DIRECTIONS


class Trials:
    """A batch of trials under construction, on its generator's device."""

    def __init__(self, size: int, generator: torch.Generator, source: Source) -> None:
        self.size, self.generator, self.device = size, generator, generator.device
        self.source = source
        self.time = torch.arange(0, TRIAL_MS, STEP_MS, device=self.device)
        self.levels: list[Tensor] = []
        """For each stimulus, its strength as (trials, time)."""
        self.patterns: list[Tensor] = []
        """For each stimulus, its (trials, features) at a strength of one."""

    def integer(self, start: int, stop: int, step: int = 1) -> Tensor:
        """Draw one of `range(start, stop, step)` for each trial."""
        count = len(range(start, stop, step))
        drawn = torch.randint(count, (self.size,), generator=self.generator, device=self.device)
        return start + step * drawn

    def one_of(self, choices: tuple[float, ...]) -> Tensor:
        return constant(choices, self.device)[self.integer(0, len(choices))]

    def uniform(self, low: float, high: float) -> Tensor:
        return torch.empty(self.size, device=self.device).uniform_(
            low, high, generator=self.generator
        )

    def show(
        self, direction: Tensor, location: Value, start: Value, stop: Value, strength: Value = 1
    ) -> None:
        self.levels.append((self._since(start) & ~self._since(stop)).float() * _column(strength))
        own = self._one_hot(direction, DIRECTIONS) if self.source == "paper" else _motion(direction)
        placed = self._one_hot(location, LOCATIONS)[..., None] * own[:, None]
        self.patterns.append(placed.flatten(1))

    def finish(self, *, cue_off: Value, respond: Tensor, respond_from: Value) -> Batch:
        """The target is to fixate until `respond_from`, and from then on it is `respond`."""
        patterns = functional.pad(torch.stack(self.patterns, 1), (0, 1))
        features = torch.stack(self.levels, 2) @ patterns
        features[..., -1] = ~self._since(cue_off)
        target = torch.where(self._since(respond_from), respond[:, None], FIXATE)
        return Batch(features, target, self._since(UNSCORED_MS))

    def _one_hot(self, value: Value, count: int) -> Tensor:
        return (torch.arange(count, device=self.device) == _column(value)).float()

    def _since(self, moment: Value) -> Tensor:
        return (self.time >= _column(moment)).expand(self.size, -1)


def _column(value: Value) -> Value:
    return value[:, None] if isinstance(value, Tensor) else value
