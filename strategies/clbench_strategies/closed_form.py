from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from clbench import (
    Classification,
    Edit,
    Model,
    Phase,
    Refused,
    Run,
    Step,
    Strategy,
    Task,
    Term,
    Trace,
    inference,
)

BATCH_SIZE = 1000


class Readout(nn.Module):
    """Scores the classes that have been seen by W h + b, where h is a fixed function of x."""

    static = True
    counts: Tensor

    def __init__(self, features: nn.Module, size: int, outputs: int) -> None:
        super().__init__()
        self.features = features
        self.weight = nn.Parameter(torch.zeros(outputs, size))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.register_buffer("counts", torch.zeros(outputs, dtype=torch.long))

    def forward(self, x: Tensor) -> Tensor:
        scores = nn.functional.linear(self.features(x), self.weight, self.bias)
        return scores.masked_fill(self.counts == 0, torch.finfo(torch.float32).min)


@dataclass
class ClosedForm(Strategy):
    """What `ncm`, `slda` and `ranpac` share: one pass that adds up statistics, then a solution.

    Sums don't depend on order, so learning task by task equals fitting all the data at once. Of
    the scenario's network only a frozen `backbone` stays.
    """

    def projection(self, size: int) -> nn.Module:
        """Return what turns the flat inputs into h."""
        return nn.Identity()

    def accumulate(self, h: Tensor) -> None:
        """Add a batch to any statistic beyond each class's count and sum."""

    def solve(self, run: Run, task: Classification) -> tuple[Tensor, Tensor | float]:
        """Return W and b."""
        raise NotImplementedError

    def network(self, run: Run) -> nn.Module:
        if not all(isinstance(task, Classification) for task in run.tasks):
            raise Refused("it keeps statistics by class, so it needs classification tasks")
        first = run.tasks[run.order[0]]
        assert isinstance(first, Classification)
        with torch.device("cpu"), torch.no_grad():
            x, usual = next(first.batches(first.train, 2)).x, run.build_network().to(run.device)
            backbone = getattr(usual, "backbone", nn.Identity())
            if any(parameter.requires_grad for parameter in backbone.parameters()):
                raise Refused("it needs fixed features, and this network's backbone trains")
            with inference(usual):
                outputs = Model(usual, [None], run.device)(x, 0).shape[-1]
                flat = backbone(x.to(torch.get_default_dtype())).flatten(1)
            projection = self.projection(flat.shape[1]).to(run.device)
            features = nn.Sequential(backbone, nn.Flatten(), projection).eval()
            return Readout(features, projection(flat).shape[1], outputs)

    def setup(self, run: Run) -> None:
        if run.combined:
            raise Refused("it takes no gradient, so another strategy would have nothing to act on")
        assert isinstance(run.model.network, Readout)
        self.readout = run.model.network
        self.sums = torch.zeros_like(self.readout.weight, dtype=torch.float64)

    def phases(self, run: Run, task: Task) -> Iterator[Phase]:
        assert isinstance(task, Classification)
        once = Phase(
            task, -(-len(task.train) // BATCH_SIZE), BATCH_SIZE, run.scenario.build_optimizer()
        )
        yield replace(once, parameters=[], shuffled=True)

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        first_output = phase.task.head.start if phase.task.head else 0
        labels = torch.arange(len(self.sums), device=run.device)[:, None] - first_output

        def add(step: Step) -> None:
            h, members = self.features(step.batch.x), labels == step.batch.y
            self.readout.counts += members.sum(1)
            self.sums += members.double() @ h.double()
            self.accumulate(h)

        yield Edit(after=add, static=True)

    @torch.no_grad()
    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        assert isinstance(phase.task, Classification)
        if not run.rehearsal:
            self.readout.weight[:], self.readout.bias[:] = self.solve(run, phase.task)

    def features(self, x: Tensor) -> Tensor:
        return self.readout.features(x.to(self.readout.weight.dtype))

    def means(self) -> Tensor:
        return self.sums / self.readout.counts.clamp(min=1)[:, None]
