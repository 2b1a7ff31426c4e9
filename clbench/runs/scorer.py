"""Score a run's model on its tasks, telling it only what the setting allows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from clbench.core.classification import Classification
from clbench.core.model import Model
from clbench.core.run import Run
from clbench.core.task import Predict, Task
from clbench.core.view import View, view_of
from clbench.runs.inferred import Inferred
from clbench.runs.measures import further_scores


@dataclass
class Scorer:
    run: Run
    infer_tasks: Callable[[Tensor], Tensor] | None
    """A strategy's choice of each example's task, if one makes it."""
    naming: Callable[[], AbstractContextManager[None]]
    """Adds to a refusal who refuses."""
    spare: View | None = None
    """The last task's sub-network, to refill for the next. So a scorer mustn't outlast training."""

    def score(self, task: Task, model: Model | None = None, phase: str = "") -> dict[str, float]:
        """Score a task, always on the same draws, without any side effect."""
        return self.scores([task], model, phase)[0]

    def scores(
        self, tasks: Sequence[Task], model: Model | None = None, phase: str = ""
    ) -> list[dict[str, float]]:
        """Score several tasks, and wait for the device only once."""
        found = [self._score(task, model or self.run.model, phase) for task in tasks]
        waiting = [value for own in found for value in own.values() if isinstance(value, Tensor)]
        read = iter(torch.stack(waiting).tolist() if waiting else ())
        return [
            {
                name: next(read) if isinstance(value, Tensor) else value
                for name, value in own.items()
            }
            for own in found
        ]

    def score_classes(self, task: Task) -> dict[str, float]:
        if not isinstance(task, Classification) or not task.classes:
            return {}
        seeded = self.run.streams.globally("score", task.index)
        with self.predicting(task, self.run.model, "") as predict, seeded:
            return task.score_classes(predict)

    def _score(self, task: Task, model: Model, phase: str) -> Mapping[str, Tensor | float]:
        streams = self.run.streams
        with self.predicting(task, model, phase) as predict, streams.globally("score", task.index):
            generator = streams.on_device(f"{self.run.scenario.score_on} batches", task.index)
            scores = dict(task.score_on_device(predict, generator))
            if isinstance(predict, Inferred):
                scores["task_accuracy"] = predict.accuracy()
            return scores | further_scores(self.run.scenario, task, predict, scores)

    @contextmanager
    def predicting(self, task: Task, model: Model, phase: str) -> Iterator[Predict]:
        """Only the task-incremental setting tells the model which task it is scored on."""
        run = self.run
        told = task.index if run.scenario.setting == "task" else None
        with self.naming(), ExitStack() as closing:
            if told is None and self.infer_tasks:
                if model is run.model and run.visit and not phase:
                    yield Inferred(run, self.infer_tasks, task, closing)
                    return
                # A phase knows its own task, and an untrained model has none to choose from.
                told = task.index if phase else run.order[0]
            compact = run.fast and told is not None
            self.spare = view_of(model, told or 0, compact=compact, spare=self.spare)
            model = self.spare.model
            closing.enter_context(run.evaluating(model))
            yield lambda x: model(x, told, phase)
