import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor, nn

from clbench import (
    SGD,
    Classification,
    Edit,
    ExtraLoss,
    Modulator,
    Periodic,
    Phase,
    Refused,
    Run,
    Step,
    Strategy,
    Task,
    TaskId,
    Term,
    Trace,
    option,
    state,
)

_EMBEDDING_BOUND = 6
_COSH_BOUND = 50
# The gates sharpen over an epoch, which on little data would be too few steps.
_SHORTEST_EPOCH = 50
_PATIENCE_EPOCHS, _RATE_DIVISOR, _LOWEST_RATE = 5, 3, 1e-4
_LARGEST_NORM = 10_000


class Attention(Modulator):
    """gate = sigmoid(s x embedding). Outside training s is at its largest, so gates are binary."""

    static = True
    s: Tensor

    def __init__(self, hidden: Mapping[str, int], tasks: int, s_max: float) -> None:
        super().__init__()
        self.embeddings = nn.ParameterDict({k: torch.randn(tasks, n) for k, n in hidden.items()})
        self.s_max = s_max
        self.register_buffer("s", torch.tensor(float(s_max)), persistent=False)

    def gates(self, task: TaskId) -> dict[str, Tensor]:
        s = self.s if self.training else self.s_max
        return {layer: torch.sigmoid(s * e[task]) for layer, e in self.embeddings.items()}


@dataclass
class HAT(Strategy):
    """Hard attention to the task: learn a gate per task, then protect the weights that it used.

    Serra et al. 2018. It trains with plain SGD, as Adam would normalise its soft masks away.
    With a the task's gates, A the maximum of past gates and e an embedding:

        within each epoch, s rises linearly from 1 / s_max to s_max
        the loss gains sparsity x sum(a (1 - A)) / sum(1 - A)
        a weight's gradient is multiplied by 1 - min(A of its output, A of its input)
        e's gradient is multiplied by s_max (cosh(s e) + 1) / (s (cosh(e) + 1))
    """

    sparsity: float = option(
        0.75, "The cost of using free units.", ge=0, grid=(0.1, 0.25, 0.75, 1.5)
    )
    s_max: float = option(400.0, "The gates' sharpness at an epoch's end, and at test.", ge=1)
    learning_rate: float = option(0.05, "SGD's step size.", gt=0)
    used: dict[str, Tensor] = state(dict)
    """A: for each unit, the maximum of its past gates."""

    needs_task_ids = True

    def setup(self, run: Run) -> None:
        if any(task.rewarded for task in run.tasks):
            raise Refused("its schedule follows epochs and a falling loss, which rewards lack")
        if run.scenario.learning_rate != type(run.scenario).learning_rate:
            raise Refused("it has its own optimiser, so set hat.learning_rate instead")
        if getattr(run.scenario, "momentum", 0):
            raise Refused("it has its own optimiser, which is SGD without momentum")
        self.attention = Attention(run.model.hidden, len(run.tasks), self.s_max)
        run.model.attach("hat", self.attention)
        self.used = {k: torch.zeros_like(e[0]) for k, e in self.attention.embeddings.items()}

    def phases(self, run: Run, task: Task) -> Iterator[Phase]:
        yield replace(run.scenario.phase(task), optimizer=SGD(self.learning_rate))

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        attention, protection, epoch = self.attention, self._protection(run, phase), _epoch(phase)
        free = torch.cat([1 - used for used in self.used.values()])

        def anneal(step: Step) -> None:
            progress = (step.number % epoch).to(attention.s) / max(epoch - 1, 1)
            attention.s.copy_(1 / self.s_max + (self.s_max - 1 / self.s_max) * progress)

        def sparsity(step: Step) -> Tensor:
            gates = attention.gates(phase.task.index)
            claimed = torch.cat([gates[layer] for layer in self.used]) * free
            return self.sparsity * claimed.sum() / free.sum().clamp(min=1e-8)

        @torch.no_grad()
        def protect_and_compensate(step: Step) -> None:
            for name, mask in protection.items():
                step.gradients[name] *= mask
            for name, e in attention.named_parameters("modulators.hat"):
                sharp = (attention.s * e).clamp(-_COSH_BOUND, _COSH_BOUND)
                step.gradients[name] *= (
                    self.s_max / attention.s * (sharp.cosh() + 1) / (e.cosh() + 1)
                )
            nn.utils.clip_grad_norm_(step.model.parameters(), _LARGEST_NORM)

        def clamp(step: Step) -> None:
            for e in attention.parameters():
                e.clamp_(-_EMBEDDING_BOUND, _EMBEDDING_BOUND)

        yield ExtraLoss(sparsity, static=True)
        yield Edit(before=anneal, gradients=protect_and_compensate, after=clamp, static=True)
        if isinstance(phase.task, Classification) and not run.rehearsal:
            yield Periodic(epoch, Plateau(run, phase.task, sparsity))

    def _protection(self, run: Run, phase: Phase) -> dict[str, Tensor]:
        """1 - min(A of the output unit, A of the input unit), or of the one that is hidden."""
        masks = {}
        for name, axes in run.model.axes.items():
            parameter = run.model.get_parameter(name)
            sides = [
                axis.spread(self.used[axis.layer]).view(-1, *[1] * (parameter.ndim - 1 - place))
                for place, axis in enumerate(axes)
                if axis
            ]
            # A row that belongs to one task, as in a head, must stay free to read any unit.
            per_task = sides and not axes[0] and (phase.task.head or name.startswith("modulators"))
            if sides and not per_task and parameter.requires_grad:
                masks[name] = 1 - reduce(torch.minimum, sides)
        return masks

    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        self.attention.s.fill_(self.s_max)
        for layer, gate in self.attention.gates(phase.task.index).items():
            self.used[layer] = self.used[layer].maximum(gate.detach())


def _epoch(phase: Phase) -> int:
    if not isinstance(phase.task, Classification):
        return phase.steps
    return min(
        phase.steps, max(_SHORTEST_EPOCH, math.ceil(len(phase.task.train) / phase.batch_size))
    )


class Plateau:
    """After each epoch, take the loss on the training set, without dropout and with binary gates.

    Slow down when it stops falling, end once the rate is too low, and keep the best epoch.
    """

    def __init__(self, run: Run, task: Classification, sparsity: Callable[[Step], Tensor]) -> None:
        self.run, self.task, self.sparsity = run, task, sparsity
        self.lowest, self.waited = math.inf, 0
        self.best: dict[str, Tensor] = {}

    def __call__(self, step: Step) -> bool:
        self.waited += 1
        if (loss := self._loss(step)) < self.lowest:
            self.lowest, self.waited, self.best = loss, 0, copy.deepcopy(step.model.state_dict())
        elif self.waited == _PATIENCE_EPOCHS:
            step.rate, self.waited = step.rate / _RATE_DIVISOR, 0
        stalled = step.rate < 1 and step.rate * step.phase.optimizer.learning_rate < _LOWEST_RATE
        if self.best and (stalled or step.index + 1 == step.phase.steps):
            step.model.load_state_dict(self.best)
        return stalled

    def _loss(self, step: Step) -> float:
        task = self.task
        with self.run.evaluating(step.model):
            batches = task.batches(task.train)
            total = sum(task.loss(step.predict(b.x), b).value * len(b.x) for b in batches)
            return float(total / len(task.train) + self.sparsity(step))
