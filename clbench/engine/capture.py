"""A recorded step in a stack, as a CUDA graph, or both. It proves itself before it is used.

It works on copies of the runs' tensors. So a failure leaves the runs untouched, and the phases of
later tasks, if they are the same work, are loaded into the same copies and the same graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from clbench.engine.hardware import Hardware
from clbench.engine.memory_layout import repeated
from clbench.engine.proof import agrees, clone, copy_state
from clbench.engine.recording import Recording
from clbench.engine.replay import Replay, replay_of
from clbench.engine.stack import Generators, stacked

Inputs = Sequence[Tensor]
"""One run's inputs for several steps, along their first axis."""

STEPS_PER_GRAPH = 8


class Capture:
    def __init__(
        self, recordings: Sequence[Recording], example: Inputs, hardware: Hardware
    ) -> None:
        """`example` has one step's inputs, without the axis of steps."""
        first, self.runs = recordings[0], len(recordings)
        self.form = first.form()
        self.loaded: Sequence[Recording] = ()
        axis = [self.runs] if self.runs > 1 else []
        self.copies: dict[int, list[Any]] = {}
        state: dict[int, Any] = {}
        for number, part in first.state.items():
            if isinstance(part, Tensor):
                state[number] = whole = repeated(part, *axis)
                self.copies[number] = list(whole) if axis else [whole]
            else:
                self.copies[number] = each = [torch.Generator(part.device) for _ in recordings]
                state[number] = Generators(each) if axis else each[0]
        self.inputs = [repeated(part, STEPS_PER_GRAPH, *axis) for part in example]
        self._load(recordings)
        self._fill([_several(example)] * self.runs)
        if axis:
            first = stacked(first, state, [part[0] for part in self.inputs], self.runs)
            if first.obstacle:
                raise RuntimeError(first.obstacle)
            state = first.state
        self.step = replay_of(first, state)
        self.graph: Callable[[], list[Tensor]] | None = None
        if hardware.graph:
            generators = [g for own in self.copies.values() for g in own if not torch.is_tensor(g)]
            self.graph = hardware.graph(lambda: take(self.step, self.inputs), generators)

    def fits(self, recordings: Sequence[Recording]) -> bool:
        return len(recordings) == self.runs and recordings[0].form() == self.form

    def _load(self, recordings: Sequence[Recording]) -> None:
        for run, recording in enumerate(recordings):
            for number, part in recording.state.items():
                copy_state(self.copies[number][run], part)

    def unload(self) -> None:
        """Copy what the steps changed back to the runs, which may then change it further."""
        loaded, self.loaded = self.loaded, ()
        for run, recording in enumerate(loaded):
            for number in recording.written:
                copy_state(recording.state[number], self.copies[number][run])

    def take(self, recordings: Sequence[Recording], inputs: Sequence[Inputs]) -> list[list[Tensor]]:
        """Take some steps of these runs, and return each one's outputs."""
        if not self.loaded:
            self._load(recordings)
            self.loaded = recordings
        parts, steps = [], len(inputs[0][0])
        for first in range(0, steps, STEPS_PER_GRAPH):
            count = min(STEPS_PER_GRAPH, steps - first)
            self._fill([[part[first : first + count] for part in own] for own in inputs])
            if self.graph and count == STEPS_PER_GRAPH:
                parts.append([output.clone() for output in self.graph()])
            else:
                parts.append(take(self.step, [part[:count] for part in self.inputs]))
        outputs = [torch.cat(pieces) for pieces in zip(*parts, strict=True)]
        if self.runs == 1:
            return [outputs]
        return [[output[:, run] for output in outputs] for run in range(self.runs)]

    def _fill(self, inputs: Sequence[Inputs]) -> None:
        for room, parts in zip(self.inputs, zip(*inputs, strict=True), strict=True):
            room[: len(parts[0])] = torch.stack(parts, 1) if self.runs > 1 else parts[0]

    def prove(self, recordings: Sequence[Recording], examples: Sequence[Inputs]) -> None:
        """Take a few steps, and raise unless each run's own recording gives the same."""
        inputs = [_several(example) for example in examples]
        with _same_global_draws(self.inputs[0].device):
            self.take(recordings, inputs)
        self.loaded = ()
        for run, (recording, own) in enumerate(zip(recordings, inputs, strict=True)):
            expected = {number: clone(recording.state[number]) for number in recording.written}
            with _same_global_draws(self.inputs[0].device):
                take(replay_of(recording, recording.state | expected), own)
            for number, right in expected.items():
                if not agrees(self.copies[number][run], right, recording.state[number]):
                    raise RuntimeError("its first steps differ from the reference's")


def take(step: Replay, inputs: Inputs) -> list[Tensor]:
    """Take a step for each row of the inputs, and return the outputs in rows too."""
    outputs = [step(row) for row in zip(*(part.unbind() for part in inputs), strict=True)]
    return [torch.stack(column) for column in zip(*outputs, strict=True)]


def _several(example: Inputs) -> Inputs:
    return [part.expand(STEPS_PER_GRAPH, *part.shape) for part in example]


def _same_global_draws(device: torch.device) -> Any:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
