"""A strategy that hands each task to one of Avalanche's. Avalanche is imported only to train."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from clbench import Classification, Refused, Run, Strategy, Task, require_extra


@dataclass
class AvalancheStrategy(Strategy):
    """Subclass it under the name of an Avalanche strategy, with a field for each argument."""

    resumable = False
    one_head_only: ClassVar[bool] = False

    def build(self, **common: Any) -> Any:
        """Return the Avalanche strategy. Override it for one that Avalanche doesn't ship."""
        from avalanche.training import supervised

        known = (base.__name__ for base in type(self).__mro__ if hasattr(supervised, base.__name__))
        return getattr(supervised, next(known))(**common, **asdict(self))

    def setup(self, run: Run) -> None:
        require_extra("avalanche", "avalanche")
        if not all(isinstance(task, Classification) for task in run.tasks):
            raise Refused("Avalanche's strategies need classification tasks")
        if self.one_head_only and any(run.model.heads):
            raise Refused("it can't use a head per task; try --set setting=class")
        if run.scenario.curve_every:
            raise Refused("its own loop records no learning curves")
        from clbench_strategies.avalanche.session import Session

        self.session = Session(run, self.build)

    def learn(self, run: Run, task: Task) -> int:
        return self.session.train(task)
