import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from clbench import Buffer, Classification, Phase, Refused, Run, Step, Strategy, Task, option
from clbench_strategies.nearest_mean import NearestMean


@dataclass
class ICaRL(Strategy):
    """iCaRL: rehearse exemplars under distillation, and predict the class with the nearest mean.

    Rebuffi et al. 2017. It trains on the task's examples and the exemplars, shuffled together.
    With g the sigmoid of an output, and f the normalised input of the last layer:

        loss = mean over examples and seen classes c of -t log g[c] - (1 - t) log(1 - g[c])
        t is the last model's g[c] for an old class, and whether c is the label for a new one
        exemplar k of a class brings the mean f of the first k nearest to the class's mean f
        the prediction is the class whose exemplars' normalised mean f is nearest
    """

    buffer: int = option(2000, "Exemplars stored in all, shared equally by the classes.", ge=1)

    def setup(self, run: Run) -> None:
        self.memory = Buffer(run, self.buffer)
        if run.scenario.setting != "class":
            raise Refused("it chooses among all the classes seen, which needs setting=class")
        self.head = NearestMean()

    def phases(self, run: Run, task: Task) -> Iterator[Phase]:
        task = cast(Classification, task)
        self.head.give_way(run)
        teacher, new = copy.deepcopy(run.model).eval(), task.train.labels.unique()
        past = cast(list[Classification], run.past_tasks)
        seen = torch.cat([new, *(own.train.labels for own in past)]).unique()
        is_old = ~torch.isin(seen, new)
        if len(seen) > self.buffer:
            raise Refused(f"buffer={self.buffer} leaves some of {len(seen)} classes no exemplar")

        def loss(step: Step) -> Tensor:
            outputs = step.outputs.index_select(1, seen)
            targets = (step.batch.y[:, None] == seen).to(outputs)
            if past:
                with torch.no_grad():
                    before = teacher(step.batch.x, task.index).index_select(1, seen).sigmoid()
                targets = before.where(is_old, targets)
            return functional.binary_cross_entropy_with_logits(outputs, targets)

        yield replace(run.scenario.phase(self.memory.joined_to(task)), objective=loss, static=True)

        chosen, share = [], -(-self.buffer // len(seen))
        for label in new:
            own = (task.train.labels == label).nonzero()[: 2 if run.rehearsal else None, 0]
            inputs = (batch.x for batch in task.batches(task.train.subset(own)))
            chosen.append(own[herd(self.head.features(run, inputs), share)])
        self.memory.balance(task, torch.cat(chosen))
        features = self.head.features(run, (batch.x for batch in self.memory.batches()))
        self.head.take_over(run, features, self.memory.stored["y"])


def herd(features: Tensor, count: int) -> Tensor:
    """Return the positions of `count` rows, each keeping the running mean nearest that of all."""
    lengths, mean = features.square().sum(1), features.mean(0)
    wanted, chosen = mean.clone(), []
    for _ in range(min(count, len(features))):
        chosen.append(best := torch.addmv(lengths, features, wanted, alpha=-2).argmin(0, True))
        lengths.index_fill_(0, best, torch.inf)
        wanted += mean - features[best][0]
    return torch.cat(chosen)
