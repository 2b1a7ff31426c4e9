from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor, nn

from clbench import Context, Network, Phase, Refused, Run, Strategy, Task, is_static
from clbench_strategies.lateral import LateralColumn, column_of, frozen_pass


class Progressive(Strategy):
    """Progressive networks: a new column for each task, which reads all the frozen earlier ones.

    Rusu et al. 2016. It forgets nothing, and grows with the square of the number of tasks.
    """

    needs_task_ids = True

    def network(self, run: Run) -> nn.Module:
        if list(run.order) != list(range(len(run.tasks))):
            raise Refused("a task's column is frozen, so it can't learn from a second visit")
        columns = (column_of(run.build_network()) for _ in run.tasks)
        return Columns([LateralColumn(column, before) for before, column in enumerate(columns)])

    def phases(self, run: Run, task: Task) -> Iterator[Phase]:
        own = run.model.names_in(f"network.columns.{task.index}")
        yield replace(run.scenario.phase(task), parameters=own, carry_optimizer=False)


class Columns(Network):
    reads_task = True

    def __init__(self, columns: Sequence[LateralColumn]) -> None:
        super().__init__()
        self.columns = nn.ModuleList(columns)
        self.static = all(is_static(own.column) for own in columns)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        frozen: list[Context] = []
        for earlier in range(int(context.task)):
            frozen.append(frozen_pass(self.columns[earlier], x, context, frozen))
        return self.columns[int(context.task)](x, context, frozen)
