from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor, nn

from clbench import Context, Network, Phase, Run, Strategy, Task, is_static


class Independent(Strategy):
    """A bound: a separate network for each task, so no forgetting and no transfer."""

    needs_task_ids = True

    def network(self, run: Run) -> nn.Module:
        return OnePerTask([run.build_network() for _ in run.tasks])

    def phases(self, run: Run, task: Task) -> Iterator[Phase]:
        own = run.model.names_in(f"network.columns.{task.index}")
        yield replace(run.scenario.phase(task), parameters=own, carry_optimizer=False)


class OnePerTask(Network):
    reads_task = True

    def __init__(self, columns: Sequence[nn.Module]) -> None:
        super().__init__()
        self.columns = nn.ModuleList(columns)
        self.static = all(map(is_static, columns))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        column = self.columns[int(context.task)]
        return column(x, context) if isinstance(column, Network) else column(x)
