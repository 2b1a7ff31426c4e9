from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from clbench import (
    LSTM,
    Batch,
    Curriculum,
    Loss,
    OptimizerName,
    Predict,
    Scenario,
    Streams,
    Task,
    option,
)
from clbench_scenarios.cognitive.families import TASKS, Family
from clbench_scenarios.cognitive.trials import FIXATE, Source, Trials, tuning

SCORED_TRIALS = 2560
ACTIONS = FIXATE + 1
WEIGHT_SPREAD = 0.05


@dataclass(eq=False)
class CognitiveTask(Task):
    """Cross-entropy against the right action at every time step."""

    name: str
    family: Family
    source: Source

    static = True

    def sample(self, size: int, generator: torch.Generator, predict: Predict) -> Batch:
        return self.family(Trials(size, generator, self.source))

    def loss(self, outputs: Tensor, batch: Batch) -> Loss:
        assert batch.mask is not None
        # With actions on the middle axis, the softmax is vectorised over time.
        losses = nn.functional.cross_entropy(outputs.mT, batch.y, reduction="none")
        return Loss((losses * batch.mask).mean())

    def score(self, predict: Predict, generator: torch.Generator) -> dict[str, float]:
        """The paper scores only the steps of a response; strictly, a whole trial must be right."""
        batch = self.sample(SCORED_TRIALS, generator, predict)
        assert batch.mask is not None
        right = torch.cat([predict(x).argmax(-1) for x in batch.x.split(256)]) == batch.y
        return {
            "accuracy": float(right[batch.y != FIXATE].double().mean()),
            "strict_accuracy": float((right | ~batch.mask).all(1).double().mean()),
        }


@dataclass(frozen=True, kw_only=True)
class Cognitive20(Scenario):
    """20 cognitive tasks on an LSTM, supervised, as in Masse et al. 2018."""

    setting: Literal["task", "domain"] = "task"
    steps: int = 6000
    batch_size: int = 256
    optimizer: OptimizerName = "masse-adam"
    hidden: int = option(256, "LSTM cells.", ge=1)
    trials: Source = option(
        "code", "Those of the authors' code, or the easier ones of their paper.", neutral="paper"
    )

    card = Path(__file__).with_name("cognitive20.toml")

    def curriculum(self, streams: Streams, data_dir: Path) -> Curriculum:
        tasks = [CognitiveTask(*item, self.trials) for item in TASKS.items()]
        return Curriculum(tasks, "generated")

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        critic = tasks[0].rewarded
        return LSTM(tuning(self.trials), self.hidden, ACTIONS, spread=WEIGHT_SPREAD, critic=critic)
