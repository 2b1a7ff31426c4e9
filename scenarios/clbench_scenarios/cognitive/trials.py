"""What every cognitive task is made of: a timeline, motion stimuli, a fixation cue and a response.

Times are in milliseconds. Each value is a tensor with one entry per trial, or one number for all.
"""

import math
from functools import cache

import torch
from torch import Tensor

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


def tuning() -> Tensor:
    """Return the (17, 68) matrix from a trial's features to the input units' activity.

    The features are the strength of each direction at each location, and the fixation cue.
    """
    turns = (
        torch.arange(DIRECTIONS)[:, None] / DIRECTIONS - torch.arange(_MOTION_UNITS) / _MOTION_UNITS
    )
    angle = 2 * math.pi * (turns - turns.round())
    motion = torch.exp(-0.5 * (angle / _TUNING_WIDTH) ** 2)
    return _PEAK * torch.block_diag(*[motion] * LOCATIONS, torch.ones(1, _FIXATION_UNITS))


@cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Copying to a GPU makes the host wait, so each table goes there once."""
    return torch.tensor(values, device=device)


def opposite(direction: Tensor) -> Tensor:
    return (direction + DIRECTIONS // 2) % DIRECTIONS


class Trials:
    """A batch of trials under construction, on its generator's device."""

    def __init__(self, size: int, generator: torch.Generator) -> None:
        self.size, self.generator, self.device = size, generator, generator.device
        self.time = torch.arange(0, TRIAL_MS, STEP_MS, device=self.device)
        shape = size, len(self.time), LOCATIONS * DIRECTIONS + 1
        self.features = torch.zeros(shape, device=self.device)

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
        level = (self._since(start) & ~self._since(stop)) * _column(strength)
        feature = (location * DIRECTIONS + direction).view(-1, 1, 1).expand(-1, len(self.time), 1)
        self.features.scatter_add_(2, feature, level.float()[..., None])

    def finish(self, *, cue_off: Value, respond: Tensor, respond_from: Value) -> Batch:
        """The target is to fixate until `respond_from`, and from then on it is `respond`."""
        self.features[..., -1] = ~self._since(cue_off)
        target = torch.where(self._since(respond_from), respond[:, None], FIXATE)
        return Batch(self.features, target, self._since(UNSCORED_MS))

    def _since(self, moment: Value) -> Tensor:
        return (self.time >= _column(moment)).expand(self.size, -1)


def _column(value: Value) -> Value:
    return value[:, None] if isinstance(value, Tensor) else value
