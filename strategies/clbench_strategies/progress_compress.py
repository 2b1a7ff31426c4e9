import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from clbench import (
    Classification,
    Context,
    Diverged,
    Network,
    Phase,
    Run,
    Step,
    Task,
    Term,
    Trace,
    is_static,
    option,
)
from clbench_strategies.distillation import distillation
from clbench_strategies.lateral import LateralColumn, column_of, frozen_pass
from clbench_strategies.online_ewc import OnlineEWC


@dataclass
class ProgressCompress(OnlineEWC):
    """Progress & Compress: an active column learns, and is distilled into a knowledge base.

    Schwarz et al. 2018. Online EWC protects the knowledge base, which is what is scored.
    """

    gamma: float = 0.99
    temperature: float = option(2.0, "Softens both distributions in the distillation.", gt=0)
    compress_rate: float = option(0.5, "Scales the learning rate while compressing.", gt=0)
    reset_active: bool = option(False, "Start each task with a new active column.")
    reset_adapters: bool = option(True, "Start each task with new adapters.", neutral=False)

    def network(self, run: Run) -> nn.Module:
        return TwoColumns(column_of(run.build_network()), _new_active_column(run))

    def phases(self, run: Run, task: Task) -> Iterator[Phase]:
        if self.reset_active:
            _renew(run)
        elif self.reset_adapters and run.visit:
            # Kept, the output's adapter grows with every task, until a new head blows SGD up.
            _renew(run, "adapters")
        usual, signals = run.scenario.phase(task), run.model.names_in("modulators")
        active = run.model.names_in("network.active") + signals
        progress = replace(usual, name="progress", parameters=active)
        try:
            yield progress
        except Diverged:
            _renew(run)
            yield progress

        rate = self.compress_rate * usual.optimizer.learning_rate
        yield replace(
            usual,
            name="compress",
            parameters=run.model.names_in("network.knowledge") + signals,
            optimizer=replace(usual.optimizer, learning_rate=rate),
            objective=self._imitation(run, usual),
            static=True,
            until=None,
        )

    def _imitation(self, run: Run, phase: Phase) -> Callable[[Step], Tensor]:
        # The active column reads the knowledge base, so the teacher is a copy of both.
        teacher, task = copy.deepcopy(run.model).eval(), phase.task

        def answer(x: Tensor) -> Tensor:
            with torch.no_grad():
                return task.logits(teacher(x, task.index, "progress"))

        answers, draws = None, 0 if run.rehearsal else phase.steps * phase.batch_size
        if isinstance(task, Classification) and len(task.train) < draws and not phase.augment:
            with run.evaluating(teacher):  # Each example comes many times, so ask only once.
                answers = torch.cat([answer(batch.x) for batch in task.batches(task.train, 64)])

        def loss(step: Step) -> Tensor:
            if answers is None or step.positions is None:
                targets = answer(step.batch.x)
            else:
                targets = answers[step.positions]
            scale = len(targets) if task.summed else 1
            return scale * distillation(task.logits(step.outputs), targets, self.temperature)

        return loss

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        if phase.name == "compress":
            yield from super().terms(run, phase)

    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        if phase.name == "compress":
            super().consolidate(run, phase, trace)


def _new_active_column(run: Run) -> LateralColumn:
    return LateralColumn(column_of(run.build_network()), sources=1)


def _renew(run: Run, part: str = "") -> None:
    """Give the active column, or a part of it, new random weights."""
    old, new = run.model.get_submodule("network.active"), _new_active_column(run)
    old.get_submodule(part).load_state_dict(new.get_submodule(part).state_dict())


class TwoColumns(Network):
    def __init__(self, knowledge: Network, active: LateralColumn) -> None:
        super().__init__()
        self.knowledge, self.active = knowledge, active
        self.hidden, self.mixes_tasks = knowledge.hidden, knowledge.mixes_tasks
        self.static = is_static(knowledge)
        self.unstabilised = frozenset(name for name, _ in active.named_parameters("active"))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if context.phase != "progress":
            return self.knowledge(x, context)
        return self.active(x, context, [frozen_pass(self.knowledge, x, context)])
