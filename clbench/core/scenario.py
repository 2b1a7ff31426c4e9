"""A scenario is a protocol: the tasks, their order, the network, the optimiser and the budget."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from torch import nn

from clbench.core.measures import Measures
from clbench.core.optimizers import SGD, Adam, Optimizer, RMSProp
from clbench.core.phase import Phase
from clbench.core.settings import option
from clbench.core.streams import Streams
from clbench.core.task import Task
from clbench.errors import ClbenchError
from clbench.limits import MOST_VISITS

Setting = Literal["task", "domain", "class"]
OptimizerName = Literal["adam", "masse-adam", "rmsprop", "sgd"]


@dataclass
class Curriculum:
    """A scenario's tasks under one seed."""

    tasks: Sequence[Task]
    fingerprint: str
    """Identifies the data that was read, whatever the seed: see `clbench.fingerprint`."""
    order: Sequence[int] = ()
    """The task of each visit. By default each task is visited once, in turn."""
    departures: Sequence[str] = ()
    """Whatever stands in for published data or weights. With any, no number is compared."""

    def __post_init__(self) -> None:
        self.order = self.order or range(len(self.tasks))
        if (length := max(len(self.order), len(self.tasks))) > MOST_VISITS:
            raise ClbenchError(f"A stream may have {MOST_VISITS:,} tasks, and this has {length:,}.")
        for index, task in enumerate(self.tasks):
            task.index = index


@dataclass(frozen=True, kw_only=True)
class Scenario(ABC):
    """Subclass it as a frozen dataclass. Its fields are its settings, and default to the paper's.

    To change only an inherited default, repeat the field with a plain value: its help and its
    bounds carry over.
    """

    setting: Setting = option("task", "Which labels are asked for; only 'task' gives task ids.")
    score_on: Literal["test", "validation"] = option(
        "test", "'validation' trains without a held-out part, and scores on that part."
    )
    steps: int = option(1000, "Training steps per task.", ge=1)
    batch_size: int = option(128, "Examples per step.", ge=1)
    optimizer: OptimizerName = option(
        "adam", "'masse-adam' is Adam with its bias correction stuck at the first step."
    )
    learning_rate: float = option(0.001, "The optimiser's step size.", gt=0)
    reset_optimizer: bool = option(True, "Start each task with a fresh optimiser.")
    full_row_every: int = option(
        1, "Score all past tasks only after every so many tasks.", ge=1, protocol=False
    )
    curve_every: int = option(
        0, "Record a learning curve, with a point every so many steps.", ge=0, protocol=False
    )
    measures: Measures = option(
        (), "Further measures, each a function with @clbench.measure.", protocol=False, neutral=()
    )
    checkpoint_every: int = option(
        0, "Also checkpoint within a task, every so many steps.", ge=0, identity=False
    )

    card: ClassVar[Path | None] = None
    """A TOML file with this scenario's tuned values and published numbers."""
    method_settings: ClassVar[tuple[str, ...]] = (
        *("optimizer", "learning_rate", "reset_optimizer", "momentum", "weight_decay", "schedule"),
        *("network", "backbone", "hidden", "heads", "output_bias", "dropout", "input_dropout"),
    )
    """What each method may choose for itself: its optimiser and its network. A report shows these
    beside the method. The rest of the protocol is the problem, which a table's methods share."""

    @abstractmethod
    def curriculum(self, streams: Streams, data_dir: Path) -> Curriculum:
        """Build the tasks on `streams.device`. Under `score_on=validation`, read no test data."""

    @abstractmethod
    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        """Return a fresh network. PyTorch's global generator is seeded for it."""

    def build_optimizer(self) -> Optimizer:
        if self.optimizer == "sgd":
            return SGD(self.learning_rate)
        if self.optimizer == "rmsprop":
            return RMSProp(self.learning_rate)
        return Adam(self.learning_rate, frozen_clock=self.optimizer == "masse-adam")

    def phase(self, task: Task) -> Phase:
        """Return the protocol's way of training one task."""
        optimizer = self.build_optimizer()
        return Phase(task, self.steps, self.batch_size, optimizer, not self.reset_optimizer)
