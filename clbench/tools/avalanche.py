"""A classification scenario as PyTorch datasets, and as an Avalanche benchmark."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clbench.config.spec import ScenarioLike, resolve_scenario
from clbench.core.classification import Classification, Examples
from clbench.core.streams import Streams
from clbench.core.task import Task
from clbench.errors import Refused, require_extra
from clbench.runs.execution import Execution


class TaskDataset:
    """One split of a task as (input, label) items. It copies no data."""

    def __init__(self, task: Classification, examples: Examples) -> None:
        self.task, self.examples = task, examples

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, position: int) -> tuple[Tensor, int]:
        batch = self.task.take(self.examples, self.examples.rows.new_tensor([position]))
        return batch.x[0], int(batch.y[0])

    def __deepcopy__(self, memo: object) -> "TaskDataset":
        return self


def as_avalanche(train: Sequence[Task], test: Sequence[Task] = ()) -> Any:
    """Return a benchmark whose two streams have an experience for each of these tasks.

    Task labels are the tasks' indices if they have heads, and else zero.
    """
    require_extra("avalanche", "avalanche")
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.scenarios.supervised import with_classes_timeline
    from avalanche.benchmarks.scenarios.task_aware import with_task_labels
    from avalanche.benchmarks.utils import DataAttribute
    from avalanche.benchmarks.utils.classification_dataset import TaskAwareClassificationDataset

    def dataset(task: Task, split: str) -> Any:
        if not isinstance(task, Classification):
            raise Refused("Only classification scenarios can be exported to Avalanche.")
        examples = getattr(task, split)
        labels = [task.index if task.head else 0] * len(examples)
        attributes = [
            DataAttribute(examples.labels.tolist(), "targets"),
            DataAttribute(labels, "targets_task_labels", use_in_getitem=True),
        ]
        return TaskAwareClassificationDataset(
            [TaskDataset(task, examples)], data_attributes=attributes
        )

    streams = {"train": [dataset(task, "train") for task in train]}
    streams |= {"test": [dataset(task, "scored") for task in test]} if test else {}
    benchmark = with_classes_timeline(with_task_labels(benchmark_from_datasets(**streams)))
    for experience in (e for stream in benchmark.streams.values() for e in stream):
        # Avalanche leaves a set here, and its own multi-head models index with it.
        experience.classes_in_this_experience = sorted(experience.classes_in_this_experience)
    return benchmark


def to_avalanche(
    scenario: ScenarioLike,
    *,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    data_dir: str | Path | None = None,
) -> Any:
    """Return a scenario's tasks, exactly as this seed has them, as an Avalanche benchmark."""
    streams = Streams(seed, torch.device("cpu"))
    with streams.globally("curriculum"):
        folder = Execution.choose(data_dir=data_dir, device="cpu").data_dir
        curriculum = resolve_scenario(scenario, settings).curriculum(streams, folder)
    return as_avalanche([curriculum.tasks[i] for i in curriculum.order], curriculum.tasks)
