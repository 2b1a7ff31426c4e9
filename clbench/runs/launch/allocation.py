"""Share the machine among runs. What bears on rounding follows from sizes, never from timing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from clbench.config.spec import Spec
from clbench.limits import memory_limit
from clbench.runs.execution import Execution, cores
from clbench.runs.launch.preflight import Survey
from clbench.runs.launch.stacks import memory_of, stacks
from clbench.runs.memory import capacity

_GPU_STACK = 8
_GPU_PROCESS_BYTES = 2**31
"""Of the host's memory."""
_USABLE = 0.7
"""The share of memory that is planned for, as strategies and data sets hold more than is seen."""


@dataclass(frozen=True)
class Unit:
    """What one process trains at a time: a run, or a stack."""

    numbers: list[int]
    threads: int
    memory: float


@dataclass(frozen=True)
class Allocation:
    units: list[Unit]
    jobs: int
    """The most units at a time, which the next two may lower."""
    cores: float
    memory: float
    """Of each device."""


def allocate(
    specs: Sequence[Spec], survey: Survey, execution: Execution, jobs: int | None, stack: int | None
) -> Allocation:
    on_gpu, free = execution.device.type == "cuda", cores()
    room = _USABLE * capacity(execution.device)
    most = jobs or (1 if on_gpu else max(1, free // (execution.threads or 1)))
    if on_gpu:
        most = min(most, max(1, int(_USABLE * memory_limit() // _GPU_PROCESS_BYTES)))
    devices = min(most, torch.cuda.device_count()) if on_gpu else 1
    size = stack or min(_GPU_STACK, math.ceil(len(survey.to_do) / most))
    groups = stacks(specs, survey.to_do, size, room / math.ceil(most / devices))
    large = [group for group in groups if not survey.to_do[group[0]].small]
    units = []
    for group in groups:
        demand = survey.to_do[group[0]]
        memory = memory_of([survey.to_do[number] for number in group])
        at_once = max(1, min(most, len(large), devices * int(room // memory)))
        begun = next((survey.threads[n] for n in group if n in survey.threads), None)
        threads = execution.threads or begun or (1 if demand.small else max(1, free // at_once))
        units.append(Unit(group, threads, memory))
    return Allocation(units, min(most, len(units)), math.inf if jobs else free, room)
