"""The one training loop. A lone run is a stack of one, and an eager step is not yet recorded."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from clbench.core.phase import Trace
from clbench.engine.capture import Capture, take
from clbench.engine.proof import failure
from clbench.engine.recording import Recording
from clbench.engine.replay import replay_of
from clbench.engine.training import Training
from clbench.engine.work import Work

# A visit of Progress & Compress has two phases.
_CAPTURES_KEPT = 2
_SECONDS_BETWEEN_REPORTS = 0.5


def train(works: Sequence[Work]) -> list[Trace | Exception]:
    """Train a phase of each run, and return its trace, or the error that ended it and it alone."""
    loop, trainings = _Loop(), []
    with ExitStack() as closing:
        for work in works:
            with loop.isolating(work):
                trainings.append(training := Training(work, closing))
                with training.acting():
                    _begin(training)
        loop.run(trainings)
    for training in trainings:
        if id(training.work) not in loop.ended:
            with loop.isolating(training.work):
                loop.ended[id(training.work)] = training.finish()
    return [loop.ended[id(work)] for work in works]


def _begin(training: Training) -> None:
    if saved := training.checkpoint and training.checkpoint.get():
        _record(training, report=False)  # Only a recording shows all that there is to restore.
        training.resume(saved)


def _record(training: Training, *, report: bool = True) -> None:
    """Take steps eagerly, until two in a row are recorded. If they are the same, all are."""
    work = training.work
    while work.plan.capture and len(training.recordings) < 2 and training.done < training.stop:
        inputs = training.inputs(1)
        unusual = training.done == 0 or inputs.block.short  # The first step may fill caches.
        outputs = training.take(inputs) if unusual else training.record(inputs)
        if len(training.recordings) == 2 and (obstacle := _obstacle(training)):
            work.fall_back(obstacle, "capture", "stacking")
        if report:
            training.took(inputs, outputs)
        else:
            training.done += 1


def _obstacle(training: Training) -> str | None:
    first, second = training.recordings
    copied = training.work.plan.stacking or training.work.engine.hardware.graph
    overlap = (
        "the step writes memory that two tensors share" if copied and second.overlaps() else None
    )
    return first.obstacle or second.obstacle or first.difference(second) or overlap


class _Loop:
    def __init__(self) -> None:
        self.ended: dict[int, Trace | Exception] = {}

    @contextmanager
    def isolating(self, *works: Work) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.ended |= {id(work): error for work in works}

    def _goes_on(self, training: Training) -> bool:
        return id(training.work) not in self.ended and training.done < training.stop

    def _recorded(self, trainings: list[Training]) -> list[Training]:
        for training in filter(self._goes_on, trainings):
            with self.isolating(training.work), training.acting():
                _record(training)
        return list(filter(self._goes_on, trainings))

    def run(self, trainings: list[Training]) -> None:
        """A stack trains until one of its runs ends or must be recorded again; then all regroup."""
        while trainings := self._recorded(trainings):
            first = min(trainings, key=lambda training: training.done)
            stack = [other for other in trainings if _can_stack(first, other)]
            with (
                self.isolating(*(training.work for training in stack)),
                first.acting() if len(stack) == 1 else nullcontext(),
            ):
                capture = _capture(stack)
                if capture or len(stack) == 1:
                    self._run_stack(stack, capture)

    def _run_stack(self, stack: list[Training], capture: Capture | None) -> None:
        first = stack[0]
        replay = first.recording and replay_of(first.recording, first.recording.state)
        most = 1
        while all(self._goes_on(own) and (own.recording or not replay) for own in stack):
            steps, start = min(training.steps_ahead() for training in stack), time.monotonic()
            steps = steps if capture else min(steps, most)  # Cutting a block changes no result.
            inputs = [training.inputs(steps) for training in stack]
            tensors = [list(own.tensors.values()) for own in inputs]
            if not replay or inputs[0].block.short:
                if capture:
                    capture.unload()
                outputs = list(map(Training.take, stack, inputs))
            elif capture:
                outputs = capture.take(_recordings(stack), tensors)
                if any(training.needs_model(steps) for training in stack):
                    capture.unload()
            else:
                with torch._C._AutoDispatchBelowADInplaceOrView():  # It spares autograd's checks.
                    outputs = [take(replay, tensors[0])]
            most = math.ceil(steps * _SECONDS_BETWEEN_REPORTS / (time.monotonic() - start + 1e-9))
            for training, own, losses in zip(stack, inputs, outputs, strict=True):
                with self.isolating(training.work):
                    training.took(own, losses)
        if capture:
            capture.unload()


def _recordings(stack: Sequence[Training]) -> list[Recording]:
    return [training.recording for training in stack if training.recording]


def _can_stack(one: Training, other: Training) -> bool:
    def form(training: Training) -> object:
        if not training.recording or not training.work.plan.stacking:
            return training
        return training.done, training.feed.form(), training.recording.form()

    return form(one) == form(other)


def _capture(stack: Sequence[Training]) -> Capture | None:
    """Return a proven capture, if the runs need one. After a failure they go a simpler way."""
    engine, recordings = stack[0].work.engine, _recordings(stack)
    if not recordings or (len(stack) == 1 and not engine.hardware.graph):
        return None
    examples = [training.example for training in stack]
    for known in engine.captures:
        if known.fits(recordings):
            return known
    del engine.captures[: 1 - _CAPTURES_KEPT]
    try:
        capture = Capture(recordings, examples[0], engine.hardware)
        capture.prove(recordings, examples)
    except Exception as error:
        for training in stack:
            training.work.fall_back(failure(error), "stacking" if len(stack) > 1 else "capture")
        return None
    engine.captures.append(capture)
    return capture
