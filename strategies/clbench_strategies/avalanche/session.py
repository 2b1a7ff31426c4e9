"""Drive an Avalanche strategy with clbench's model, optimiser, batches and budget."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from avalanche.benchmarks.utils.data_loader import TaskBalancedDataLoader
from avalanche.core import SupervisedPlugin
from avalanche.logging import BaseLogger
from avalanche.models import MultiTaskModule
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor, nn
from torch.utils.data import DataLoader

from clbench import Model, Optimizer, Phase, Run, Task, as_avalanche


class Session:
    def __init__(self, run: Run, build: Callable[..., Any]) -> None:
        self.run, self.budget = run, Budget(run)
        phase = run.scenario.phase(run.tasks[0])
        model = (Headed if any(run.model.heads) else Plain)(run.model)
        self.strategy = build(
            model=model,
            optimizer=Stepper(model.parameters(), phase.optimizer),
            criterion=nn.CrossEntropyLoss(),
            train_mb_size=phase.batch_size,
            train_epochs=1,
            device=run.device,
            evaluator=EvaluationPlugin(loggers=[BaseLogger()]),
        )
        self.strategy.plugins.append(self.budget)

    def train(self, task: Task) -> int:
        self.budget.phase, self.budget.steps = self.run.scenario.phase(task), 0
        modes = [(part, part.training) for part in self.run.model.modules()]
        experience = as_avalanche([task]).train_stream[0]
        experience.current_experience = self.run.visit
        with warnings.catch_warnings():
            warnings.showwarning = _unless_deprecation(warnings.showwarning)
            self.strategy.train(experience, eval_streams=[], pin_memory=False)
        # Some strategies train a copy of the model.
        self.run.model.load_state_dict(self.strategy.model.model.state_dict())
        for part, training in modes:
            part.training = training
        return self.budget.steps


def _unless_deprecation(show: Callable[..., None]) -> Callable[..., None]:
    """Avalanche warns of its own deprecated calls, and overrides filters to do so."""

    def filtered(message: Any, category: type[Warning], *rest: Any) -> None:
        if not issubclass(category, DeprecationWarning):
            show(message, category, *rest)

    return filtered


class Budget(SupervisedPlugin):
    """Makes Avalanche's one epoch last exactly the scenario's steps."""

    phase: Phase

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.steps = run, 0

    def before_training_epoch(self, strategy: Any, **_: Any) -> None:
        if not self.phase.carry_optimizer:
            strategy.optimizer.state.clear()
        self.augmenting = self.run.generator("augment")
        stock = type(strategy.dataloader) in (DataLoader, TaskBalancedDataLoader)
        batches = self._drawn(strategy.adapted_dataset) if stock else _cycled(strategy.dataloader)
        strategy.dataloader = itertools.islice(batches, self.phase.steps)

    def before_forward(self, strategy: Any, **_: Any) -> None:
        if self.phase.augment:
            strategy.mbatch[0] = self.phase.augment(strategy.mbatch[0], self.augmenting)

    def before_update(self, strategy: Any, **_: Any) -> None:
        phase = self.phase
        strategy.optimizer.rate = phase.schedule(self.steps / phase.steps) if phase.schedule else 1
        strategy.optimizer.decay = phase.weight_decay

    def after_update(self, strategy: Any, **_: Any) -> None:
        self.steps += 1

    def _drawn(self, dataset: Any) -> Iterator[Any]:
        """On the task's own data, these are the engine's very batches."""
        generator, size = self.run.batch_generator(), self.phase.batch_size
        while True:
            if self.phase.shuffled:
                drawn = torch.randperm(len(dataset), generator=generator, device=generator.device)
            else:
                drawn = torch.randint(
                    len(dataset), (size,), generator=generator, device=generator.device
                )
            for batch in drawn.split(size):
                yield dataset.collate_fn([dataset[position] for position in batch.tolist()])


def _cycled(loader: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


class CopySnapshots(SupervisedPlugin):
    """Makes Avalanche's SI do on a CPU what it does on a GPU.

    It snapshots weights with `.cpu()`, which on a CPU copies nothing. Every change then reads as
    zero, and the method is fine-tuning.
    """

    def __init__(self, si: Any) -> None:
        super().__init__()
        self.si = si

    def before_training_exp(self, strategy: Any, **_: Any) -> None:
        _copy(self.si.ewc_data[0])

    def before_training_iteration(self, strategy: Any, **_: Any) -> None:
        _copy(self.si.syn_data["old_theta"])


def _copy(snapshots: dict[str, Any]) -> None:
    for snapshot in snapshots.values():
        snapshot.data = snapshot.data.clone()


class Plain(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, 0)


class Headed(MultiTaskModule):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, task_labels: Tensor | int | None) -> Any:
        if task_labels is None:
            return self.forward_all_tasks(x)
        on_device = task_labels.to(x.device) if isinstance(task_labels, Tensor) else task_labels
        return self.model(x, on_device)

    def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
        return self.model(x, int(task_label))


class Stepper(torch.optim.Optimizer):
    """The scenario's optimiser, in the form that Avalanche takes."""

    def __init__(self, parameters: Iterable[Tensor], rule: Optimizer) -> None:
        super().__init__(parameters, {"lr": rule.learning_rate})
        self.rule, self.rate, self.decay = rule, 1.0, 0.0

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                state = self.state[parameter]
                if not state:
                    zeros = [torch.zeros_like(parameter) for _ in range(self.rule.moments)]
                    state.update(steps=0, moments=zeros)
                state["steps"] += 1
                with torch.no_grad():
                    gradient = (
                        parameter.grad.add(parameter, alpha=self.decay)
                        if self.decay
                        else parameter.grad
                    )
                    change = self.rule.change(parameter, gradient, state["moments"], state["steps"])
                    parameter.add_(change, alpha=self.rate)
