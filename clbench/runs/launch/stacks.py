"""Which runs train together as a stack, and the memory that they take."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from clbench.config.spec import Spec
from clbench.runs.demand import Demand
from clbench.runs.job import Job
from clbench.runs.shared_data import SharedData

_PROCESS_BYTES = 2**29


def demand_in_a_stack(job: Job) -> Demand:
    """Data that differs under the next seed, or can't be shared, counts as each run's own."""
    data, demand = SharedData(), job.demand
    data.adopt(job.curriculum.tasks)
    following = Job(replace(job.spec, seed=job.spec.seed + 1, folder=None), job.execution)
    shared = data.adopt(following.curriculum.tasks)
    own = demand.own_bytes + max(0, demand.data_bytes - shared)
    return replace(demand, own_bytes=own, data_bytes=shared, stackable=True)


def memory_of(stack: Sequence[Demand]) -> int:
    """While a stack loads, one more copy of the data is there for a moment."""
    data = min(len(stack), 2) * stack[0].data_bytes
    return _PROCESS_BYTES + data + sum(demand.own_bytes for demand in stack)


def stacks(
    specs: Sequence[Spec], demands: Mapping[int, Demand], size: int, room: float
) -> list[list[int]]:
    """Group runs that can stack and differ only in seed or strength, as many as fit in `room`."""
    groups: list[list[int]] = []
    filling: dict[object, list[int]] = {}
    for number, demand in demands.items():
        spec, kind = specs[number], None
        if demand.stackable:
            kind = spec.scenario_name, spec.strategy_name, json.dumps(spec.config("protocol"))
        group = filling.get(kind, []) if kind else []
        if not 0 < len(group) < size or memory_of([demands[n] for n in (*group, number)]) > room:
            groups.append(group := [])
            filling[kind] = group
        group.append(number)
    return groups
