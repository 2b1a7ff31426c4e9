from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from clbench import IMPOSSIBLE_LOGIT, Classification, Phase, Refused, Run, Step, Term
from clbench_strategies.er import ER


@dataclass
class ERACE(ER):
    """Replay with an asymmetric cross-entropy: new examples don't push the old classes down.

    Caccia et al. 2022. It is `er`, with the old classes left out of the new examples' softmax:

        CE(new) = -log(exp(z[y]) / sum of exp(z[c]) over the classes c that aren't old)
    """

    def setup(self, run: Run) -> None:
        super().setup(run)
        if run.scenario.setting != "class":
            raise Refused("it masks old classes, which compete with new ones only if setting=class")

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        tasks = cast(list[Classification], [phase.task, *run.past_tasks])
        seen = torch.cat([task.train.labels for task in tasks]).unique()
        self.old = seen[~torch.isin(seen, tasks[0].train.labels)]
        yield from super().terms(run, phase)

    def own_loss(self, step: Step) -> Tensor:
        outputs = step.outputs.index_fill(1, self.old, IMPOSSIBLE_LOGIT)
        step.loss = step.phase.task.loss(outputs, step.batch)
        return step.loss.value
