"""A strategy is a dataclass of hyperparameters with a few optional hooks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from clbench.core.phase import Phase, Trace
from clbench.core.run import Run
from clbench.core.task import Task
from clbench.core.terms import Term


@dataclass
class Strategy:
    """Subclass it as a dataclass, and override the hooks that the method needs.

    `setup`, `terms` and `consolidate` are shared among the strategies of a combination. `network`,
    `phases` and `infer_tasks` have one owner, and `learn` combines with nothing. Any hook may raise
    `clbench.Refused` with a reason.

    Every attribute that isn't a setting is checkpointed. The global random generators are seeded
    for each hook.
    """

    needs_task_ids: ClassVar[bool] = False
    """It must be told the task at test time, by the scenario or by a strategy's `infer_tasks`."""
    sees_all_tasks: ClassVar[bool] = False
    """It reads tasks before their turn, so it is a bound and not a continual learner."""
    resumable: ClassVar[bool] = True
    """If false, nothing is checkpointed and a stopped run starts again."""
    scenario_settings: ClassVar[Mapping[str, Any]] = {}
    """Values that it needs from any scenario that has these settings. A user's own still win."""
    small_settings: ClassVar[Mapping[str, Any]] = {}
    """Its own settings under `clbench check`, if the defaults take long even on tiny tasks."""

    def network(self, run: Run) -> nn.Module:
        """Build the network. `run.model` doesn't exist yet."""
        return run.build_network()

    def setup(self, run: Run) -> None:
        """Attach gates or inputs to `run.model`. It runs again on a resume, before state loads."""

    def phases(self, run: Run, task: Task) -> Iterable[Phase]:
        """Yield the optimisations of one visit. Each has run by the time the next is asked for.

        If one diverges, its `yield` raises `Diverged`. To recover, mend the model and yield more.
        """
        yield run.scenario.phase(task)

    def terms(self, run: Run, phase: Phase) -> Iterable[Term]:
        """Yield what this strategy adds to a phase."""
        return ()

    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        """Update this strategy's memory after a phase."""

    def infer_tasks(self, run: Run, x: Tensor) -> Tensor:
        """Return a task's index for each example, from that example's input alone.

        Unless `setting=task`, each example is then scored as that task. It is called once a task
        has been learned, with `run.model` in evaluation mode and autograd off.
        """
        raise NotImplementedError

    def learn(self, run: Run, task: Task) -> int:
        """Train `run.model` with a loop of the strategy's own, and return the steps taken."""
        raise NotImplementedError

    @classmethod
    def overrides(cls, hook: str) -> bool:
        return getattr(cls, hook) is not getattr(Strategy, hook)
