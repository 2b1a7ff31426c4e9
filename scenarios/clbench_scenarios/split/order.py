"""Which classes each task gets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from clbench import (
    Classification,
    ClassificationScenario,
    ClbenchError,
    Examples,
    Streams,
    option,
    unknown,
)
from clbench_scenarios.split.classes import tasks_of_classes


@dataclass(frozen=True, kw_only=True)
class ClassSplit(ClassificationScenario):
    """A scenario that deals the classes of one data set to its tasks."""

    n_tasks: int = option(5, "The number of tasks.", ge=1, le=10_000, neutral=5)
    shuffle: bool = option(
        True, "Deal the classes to tasks by seed, instead of in sorted order.", neutral=True
    )
    class_order: int | tuple[int | str, ...] | None = option(
        None, "A list of classes, or the seed of NumPy's permutation, such as 1993.", neutral=None
    )
    first_task: int = option(0, "Classes in the first task; 0 is an equal share.", ge=0, neutral=0)
    unseen: Literal["compete", "masked"] = option(
        "compete", "Under setting=class, the outputs of classes yet to come.", neutral="compete"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.unseen == "masked" and self.setting != "class":
            raise ClbenchError("unseen=masked needs setting=class, in which classes compete.")
        if self.first_task and self.setting == "domain":
            raise ClbenchError("first_task needs setting=task or class: domains share a head.")
        if isinstance(self.class_order, int) and not 0 <= self.class_order < 2**32:
            raise ClbenchError(f"class_order={self.class_order} is no seed of NumPy's.")

    def groups(self, classes: Sequence[str], streams: Streams) -> list[list[int]]:
        """Return each task's classes, as positions among these names."""
        order, least = self._order(classes, streams), 1 if self.setting == "class" else 2
        first, rest = order[: self.first_task], order[self.first_task :]
        others = self.n_tasks - bool(self.first_task)
        if self.first_task and (
            not least <= self.first_task <= len(order) - least * others
            or (len(rest) and not others)
        ):
            raise ClbenchError(
                f"first_task={self.first_task} doesn't fit {len(order)} classes in "
                f"n_tasks={self.n_tasks} of {least} or more."
            )
        if len(rest) < least * others:
            raise ClbenchError(
                f"{len(order)} classes are too few for n_tasks={self.n_tasks} of {least} or more."
            )
        return [part.tolist() for part in (first, *rest.tensor_split(others or 1)) if len(part)]

    def split(
        self,
        train: Examples,
        scored: Examples,
        groups: Sequence[list[int]],
        transform: Callable[[Tensor], Tensor],
        classes: Sequence[str],
        names: Sequence[str] = (),
    ) -> list[Classification]:
        tasks = tasks_of_classes(
            train, scored, groups, self.setting, transform, names, classes.__getitem__
        )
        for task in tasks if self.unseen == "masked" else ():
            task.open_outputs = max(task.classes) + 1
        return tasks

    def _order(self, classes: Sequence[str], streams: Streams) -> Tensor:
        if isinstance(self.class_order, int):
            return torch.from_numpy(
                np.random.RandomState(self.class_order).permutation(len(classes))
            )
        if self.class_order is None:
            order = torch.randperm(len(classes), generator=streams.host("classes"))
            return order if self.shuffle else order.sort().values
        # A number is a class's own label if there is such a label, and else its position.
        numbered = all(str(own) in classes for own in self.class_order)
        known: dict[int | str, int] = {name: position for position, name in enumerate(classes)}
        known |= {} if numbered else {position: position for position in range(len(classes))}
        given = [str(own) if numbered else own for own in self.class_order]
        if strangers := [own for own in given if own not in known]:
            raise unknown("class in class_order", str(strangers[0]), classes)
        if len({known[own] for own in given}) < len(given):
            raise ClbenchError("class_order names a class twice.")
        return torch.tensor([known[own] for own in given], dtype=torch.long)
