"""Cut a data set into tasks by class, for each of the three settings of van de Ven et al. 2022."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from torch import Tensor

from clbench import Classification, Examples, Setting, Task


def tasks_of_classes(
    train: Examples,
    scored: Examples,
    groups: Sequence[list[int]],
    setting: Setting,
    transform: Callable[[Tensor], Tensor],
    names: Sequence[str] = (),
    name_of_class: Callable[[int], str] = str,
) -> list[Classification]:
    """Task-incremental tasks get a head each, and domain-incremental ones share one.

    Class-incremental tasks each have their own outputs too, but all outputs compete throughout.
    """
    tasks: list[Classification] = []
    for classes, start in zip(groups, accumulate(map(len, groups), initial=0), strict=False):
        first_label = start if setting == "class" else 0
        own = [examples.of_classes(classes, first_label) for examples in (train, scored)]
        head = range(start, start + len(classes)) if setting == "task" else None
        name = names[len(tasks)] if names else f"task_{len(tasks) + 1}"
        named = dict(enumerate(map(name_of_class, classes), first_label))
        tasks.append(Classification(name, own[0], own[1], transform, head, True, classes=named))
    return tasks


def outputs_for(tasks: Sequence[Task]) -> int:
    """Return how many outputs a network needs for these classification tasks."""
    return max(
        task.head.stop if task.head else int(task.train.labels.max()) + 1
        for task in tasks
        if isinstance(task, Classification)
    )


def from_bytes(images: Tensor) -> Tensor:
    return images.float().div_(255)
