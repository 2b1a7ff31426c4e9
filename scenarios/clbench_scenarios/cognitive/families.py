"""The 20 tasks, by family, as the code of Masse et al. 2018 or their supplement has them."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch

from clbench import Batch
from clbench_scenarios.cognitive.trials import (
    DIRECTIONS,
    FIXATE,
    LOCATIONS,
    NEVER,
    STEP_MS,
    TRIAL_MS,
    Trials,
    Value,
    constant,
    opposite,
)

Family = Callable[[Trials], Batch]

ONSET = 400
BRIEF = 300
DELAYS = (200, 400, 800)
DIFFERENCES = (-0.4, -0.2, -0.1, 0.1, 0.2, 0.4)


def go(trials: Trials, *, timing: Literal["cued", "reaction", "delayed"], anti: bool) -> Batch:
    """Respond toward one stimulus, or away from it."""
    direction, location = trials.integer(0, DIRECTIONS), trials.integer(0, LOCATIONS)
    cue_off: Value
    if timing == "delayed":
        trials.show(direction, location, ONSET, ONSET + BRIEF)
        respond_from = cue_off = trials.one_of((900, 1100, 1500))
    else:
        onset = trials.integer(ONSET, 1400, STEP_MS)
        offset = TRIAL_MS - STEP_MS if trials.source == "code" else NEVER
        trials.show(direction, location, onset, offset)
        cue_off = NEVER if timing == "reaction" else 1400
        respond_from = onset if timing == "reaction" else torch.full_like(onset, 1400)
    respond = opposite(direction) if anti else direction
    return trials.finish(cue_off=cue_off, respond=respond, respond_from=respond_from)


def decision(
    trials: Trials, *, shown: tuple[int, ...], judged: tuple[int, ...], delayed: bool
) -> Batch:
    """Respond toward the stronger of two directions, by their strength at the judged locations."""
    # The two are from pi/2 to 3 pi/2 apart.
    if delayed and trials.source == "code":
        first, gap = trials.uniform(0, DIRECTIONS), trials.uniform(2, 6)
    else:
        widest = 5 if trials.source == "code" else 6
        first, gap = trials.integer(0, DIRECTIONS), trials.integer(2, widest + 1)
    second = (first + gap) % DIRECTIONS
    first_off: Value
    second_on: Value
    if delayed:
        first_off = ONSET + BRIEF
        second_on = first_off + trials.one_of(DELAYS)
        second_off = second_on + BRIEF
    else:
        second_on = ONSET
        first_off = second_off = ONSET + trials.one_of(DELAYS)

    levels = len(DIFFERENCES)
    level = [trials.integer(0, levels) for _ in range(LOCATIONS)]
    if len(judged) == LOCATIONS and trials.source == "paper":
        # Any level but the one that cancels the first location's, which would leave no answer.
        level[1] = (levels - 1 - level[0] + trials.integer(1, levels)) % levels
    difference = constant(DIFFERENCES, trials.device)[torch.stack(level)]
    mean = trials.uniform(0.8, 1.2)
    for location in shown:
        trials.show(first, location, ONSET, first_off, mean + difference[location])
        trials.show(second, location, second_on, second_off, mean - difference[location])

    first_is_stronger = torch.stack([difference[location] for location in judged]).sum(0) > 0
    # A tie goes to the second, and a direction between two actions to the nearer.
    respond = torch.where(first_is_stronger, first, second).round().long() % DIRECTIONS
    return trials.finish(cue_off=second_off, respond=respond, respond_from=second_off)


def matching(trials: Trials, *, by: Literal["sample", "category"], anti: bool) -> Batch:
    """Respond or not, by whether two stimuli match, as half do."""
    first, match = trials.integer(0, DIRECTIONS), trials.integer(0, 2) == 1
    if by == "sample":
        second = torch.where(match, first, (first + trials.integer(1, DIRECTIONS)) % DIRECTIONS)
    else:
        size = DIRECTIONS // 2  # A category is four adjacent directions.
        category = torch.where(match, first // size, 1 - first // size)
        second = size * category + trials.integer(0, size)
    second_on = ONSET + BRIEF + trials.one_of(DELAYS)
    second_off = second_on + BRIEF
    location = trials.integer(0, LOCATIONS)
    trials.show(first, location, ONSET, ONSET + BRIEF)
    trials.show(second, location, second_on, second_off)
    if trials.source == "paper":
        respond = torch.where(match, opposite(second) if anti else second, FIXATE)
    else:
        respond = torch.where(match, FIXATE, second) if anti else torch.where(match, first, FIXATE)
    return trials.finish(cue_off=second_off, respond=respond, respond_from=second_off)


TASKS: dict[str, Family] = {
    "Go": partial(go, timing="cued", anti=False),
    "RT Go": partial(go, timing="reaction", anti=False),
    "Dly Go": partial(go, timing="delayed", anti=False),
    "Anti-Go": partial(go, timing="cued", anti=True),
    "Anti-RT Go": partial(go, timing="reaction", anti=True),
    "Anti-Dly Go": partial(go, timing="delayed", anti=True),
    "DM1": partial(decision, shown=(0,), judged=(0,), delayed=False),
    "DM2": partial(decision, shown=(1,), judged=(1,), delayed=False),
    "Ctx DM1": partial(decision, shown=(0, 1), judged=(0,), delayed=False),
    "Ctx DM2": partial(decision, shown=(0, 1), judged=(1,), delayed=False),
    "MultStim DM": partial(decision, shown=(0, 1), judged=(0, 1), delayed=False),
    "Dly DM1": partial(decision, shown=(0,), judged=(0,), delayed=True),
    "Dly DM2": partial(decision, shown=(1,), judged=(1,), delayed=True),
    "Ctx Dly DM1": partial(decision, shown=(0, 1), judged=(0,), delayed=True),
    "Ctx Dly DM2": partial(decision, shown=(0, 1), judged=(1,), delayed=True),
    "MultStim Dly DM": partial(decision, shown=(0, 1), judged=(0, 1), delayed=True),
    "DMS": partial(matching, by="sample", anti=False),
    "DMC": partial(matching, by="category", anti=False),
    "ADMS": partial(matching, by="sample", anti=True),
    "ADMC": partial(matching, by="category", anti=True),
}
