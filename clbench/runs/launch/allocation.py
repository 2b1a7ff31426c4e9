"""Share the machine among runs. What bears on rounding follows from sizes, never from timing."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from clbench.config.spec import Spec
from clbench.limits import memory_limit
from clbench.runs.demand import Demand
from clbench.runs.execution import Execution, cores
from clbench.runs.launch.preflight import Survey
from clbench.runs.memory import capacity

_GPU_STACK = 8
_PROCESS_BYTES = 2**29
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
        most = min(most, max(1, int(_USABLE * memory_limit() // (4 * _PROCESS_BYTES))))
    devices = min(most, torch.cuda.device_count()) if on_gpu else 1
    size = stack or (min(_GPU_STACK, math.ceil(len(survey.to_do) / most)) if on_gpu else 1)
    groups = _stacks(specs, survey, size, room / math.ceil(most / devices))
    large = [group for group in groups if not survey.to_do[group[0]].small]
    units = []
    for group in groups:
        demand = survey.to_do[group[0]]
        memory = _memory(demand, len(group))
        at_once = max(1, min(most, len(large), devices * int(room // memory)))
        begun = next((survey.threads[n] for n in group if n in survey.threads), None)
        threads = execution.threads or begun or (1 if demand.small else max(1, free // at_once))
        units.append(Unit(group, threads, memory))
    return Allocation(units, min(most, len(units)), math.inf if jobs else free, room)


def _memory(demand: Demand, runs: int) -> int:
    """While a stack loads, one more copy of the data is there for a moment."""
    return _PROCESS_BYTES + runs * demand.own_bytes + min(runs, 2) * demand.data_bytes


def _stacks(specs: Sequence[Spec], survey: Survey, size: int, room: float) -> list[list[int]]:
    """Group runs that can stack and differ only in seed or strength, as many as fit in `room`."""
    alike: dict[object, list[int]] = defaultdict(list)
    for number in survey.to_do:
        spec, kind = specs[number], None
        if size > 1:
            kind = spec.scenario_name, spec.strategy_name, json.dumps(spec.config("protocol"))
        alike[kind or number].append(number)
    groups = []
    for own in alike.values():
        demand, runs = survey.to_do[own[0]], min(size, len(own))
        while runs > 1 and _memory(demand, runs) > room:
            runs -= 1
        groups += [own[start : start + runs] for start in range(0, len(own), runs)]
    return groups
