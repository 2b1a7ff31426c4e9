"""One run's phase while it trains: how far it is, and what happens between its steps."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from clbench.core.network import is_static
from clbench.core.phase import Step, Trace
from clbench.core.sampler import Block
from clbench.core.task import Loss, filled, joined, mapped, tensors_of
from clbench.core.terms import Periodic
from clbench.core.view import view_of
from clbench.engine import midphase, plain
from clbench.engine.dropout import HashedDropout
from clbench.engine.feed import Feed, Inputs
from clbench.engine.layers import fast_layers
from clbench.engine.plan import has_code, has_code_in_steps
from clbench.engine.recorder import record
from clbench.engine.recording import Recording, State
from clbench.engine.step import RecordedStep, Stepper, freezing, require_finite
from clbench.engine.update import FusedUpdate, Update
from clbench.engine.work import Work

# Reading the loss makes the host wait for a GPU.
_STEPS_BETWEEN_CHECKS = 256


class Training:
    def __init__(self, work: Work, closing: ExitStack) -> None:
        """Prepare the model for the phase, until `closing` closes."""
        self.work, phase, plan, hardware = work, work.phase, work.plan, work.engine.hardware
        self.view = view = view_of(work.model, phase.task.index, compact=plan.compaction.used)
        self.keyed = is_static(view.model.network)
        drop = hardware.dropout if work.engine.fast else plain.drop
        self.dropout = HashedDropout(drop, view.units, eager=not plan.capture)
        products, relayout = plan.sparse_products.used, not has_code(phase, work.terms)
        closing.enter_context(freezing(view.model, phase))
        layers = fast_layers(view.model, self.dropout, products, relayout, phase.batch_size)
        closing.enter_context(layers)
        parts = view, phase, work.terms, work.state
        self.update = FusedUpdate(*parts, hardware.update) if plan.fused_update else Update(*parts)
        self.stepper, self.feed = Stepper(work.terms, self.update), Feed(work, self.update)
        self.periodic = [term for term in work.terms if isinstance(term, Periodic)]
        if phase.until:
            self.periodic.append(Periodic(phase.until_every or 1, phase.until))
        self.recent: list[list[Loss]] = [[] for _ in self.periodic]
        self.done, self.rate = 0, 1.0
        self.stop = phase.steps if self.update.parameters or self.stepper.edits else 0
        self.recordings: list[Recording] = []
        self.draws: list[Callable[[], object]] | None = []
        """Calls that give the global generators this phase's states; None while they have them."""
        self.checkpoint = None if self.periodic else work.checkpoint

    @property
    def recording(self) -> Recording | None:
        """The step to replay, if there is one."""
        return self.recordings[1] if self.work.plan.capture and len(self.recordings) == 2 else None

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Within this, the global generators are this phase's own."""
        if self.draws is None:
            yield
            return
        generators = midphase.global_generators(self.work.streams.device)
        with self.work.streams.globally(f"training/{self.work.number}", self.work.visit):
            for restore in self.draws:
                restore()
            self.draws = None
            try:
                yield
            finally:
                self.draws = [partial(g.set_state, g.get_state()) for g in generators.values()]
                self.draws.append(partial(np.random.set_state, np.random.get_state()))
                self.draws.append(partial(random.setstate, random.getstate()))

    def steps_ahead(self) -> int:
        """Return how many steps can be taken in one go."""
        ends = [(self.done // every + 1) * every for every in self._pauses()]
        return min(self.stop, self._block().steps.stop, *ends) - self.done

    def _block(self) -> Block:
        if self.done >= self.feed.block.steps.stop:
            with self.acting():  # A transform may draw from the global generators.
                self.feed.advance()
        return self.feed.block

    def _pauses(self) -> list[int]:
        others = self.work.observer.pause_every, self.checkpoint.every if self.checkpoint else 0
        return [term.every for term in self.periodic] + [every for every in others if every]

    def inputs(self, steps: int) -> Inputs:
        return self.feed.inputs(self._block(), range(self.done, self.done + steps), self.rate)

    def take(self, inputs: Inputs) -> list[Tensor]:
        """Take steps eagerly, and return the tensors of their losses, with a row for each."""
        rate, outputs = self.rate, []
        with self.acting():
            for index in inputs.steps:
                row = inputs.row(index)
                if self.rate != rate:
                    row.pop("constants", None)
                outputs.append(self._step(self._new_step(inputs, index, row), row))
        return [torch.stack(column) for column in zip(*outputs, strict=True)]

    def record(self, inputs: Inputs) -> list[Tensor]:
        """Do the same for one step, and keep its recording."""
        row, outputs = inputs.row(self.done), []
        step = self._new_step(inputs, self.done, row, RecordedStep)
        self.example = list(row.values())

        def take() -> list[Tensor]:
            outputs.extend(self._step(step, row))
            return outputs

        generators = midphase.global_generators(self.work.streams.device).values()
        draws = [generator.get_state() for generator in generators]
        self.recordings.append(record(take, self.example))
        if not all(map(torch.equal, draws, (generator.get_state() for generator in generators))):
            self.work.fall_back("the step draws from PyTorch's global generator", "stacking")
        return [output[None] for output in outputs]

    def _new_step(
        self, inputs: Inputs, index: int, row: dict[str, Tensor], kind: type[Step] = Step
    ) -> Step:
        step = kind(self.view.model, self.work.phase, index, self.feed.generator, self.rate)
        inputs.give(step, row)
        return step

    def _step(self, step: Step, row: dict[str, Tensor]) -> list[Tensor]:
        self.dropout.begin_step(row["key"] if self.keyed else None)
        self.stepper.take(step, row.get("constants"))
        self.dropout.begin_step(None)
        self.rate, self.latest = step.rate, step
        self.loss = mapped(step.loss, Tensor.detach) if "loss" in vars(step) else None
        return list(tensors_of(self.loss).values()) if self.loss else []

    def needs_model(self, steps: int) -> bool:
        """Return whether the model must be up to date after so many more steps."""
        end = self.done + steps
        return end == self.stop or any(end % every == 0 for every in self._pauses())

    def took(self, inputs: Inputs, outputs: Sequence[Tensor]) -> None:
        """Do whatever is due after these steps."""
        before, self.done, step = self.done, inputs.steps.stop, self.latest
        if step.index != self.done - 1:  # They were replayed.
            step = self._new_step(inputs, self.done - 1, inputs.row(self.done - 1))
        if self.loss:
            step.recent = filled(self.loss, dict(zip(tensors_of(self.loss), outputs, strict=True)))
            if "loss" not in vars(step):
                step.loss = mapped(step.recent, lambda rows: rows[-1])
            if before // _STEPS_BETWEEN_CHECKS < self.done // _STEPS_BETWEEN_CHECKS:
                require_finite([step.loss.value], self.work.phase.task.name)
        if self.work.observer.pause_every and self.needs_model(0):
            self.view.write_back()
        self.work.observer.stepped(step)
        self._act_periodically(step)
        every = self.checkpoint.every if self.checkpoint else 0
        if every and (self.done % every == 0 or self.done == self.stop > every):
            self._save()

    def _act_periodically(self, step: Step) -> None:
        latest = step.recent
        for term, recent in zip(self.periodic, self.recent, strict=True):
            recent += [latest] if latest else []
            if self.done % term.every == 0 or self.done == self.work.phase.steps:
                step.recent = joined(recent) if recent else None
                recent.clear()
                with self.acting():
                    self.stop = self.done if term.action(step) else self.stop
                self.rate = step.rate
                if term.action is not self.work.phase.until:  # It may have changed the step.
                    self.recordings.clear()

    def _state(self) -> dict[str, State] | None:
        """Without its recording, what a strategy's code holds is unknown."""
        opaque = has_code_in_steps(self.work.phase, self.work.terms)
        if opaque and not self.recording:
            return None
        recording = self.recording if opaque else None
        unseen = bool(self.periodic)  # Code between steps may change even frozen weights.
        return midphase.state_of(self.update, self.feed.generator, recording, frozen_too=unseen)

    def _save(self) -> None:
        if self.checkpoint and (state := self._state()):
            with self.acting():
                self.checkpoint.put(midphase.saved(state, self.done, self.rate))

    def resume(self, saved: dict[str, Tensor]) -> None:
        if (state := self._state()) and (progress := midphase.restore(state, saved)):
            self.done, self.rate = progress
            self.feed.seek(self.done)

    def finish(self) -> Trace:
        if reason := self.work.engine.hardware.kernel_failure:
            self.work.fall_back(reason, "triton")
        self.work.state.steps += self.done
        require_finite(list(self.update.parameters.values()), self.work.phase.task.name)
        self.view.write_back()
        return self.update.trace(self.done)
