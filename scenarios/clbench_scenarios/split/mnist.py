from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from clbench import MLP, ClassificationScenario, Curriculum, Streams, Task, option
from clbench_scenarios.datasets.common import on_device
from clbench_scenarios.datasets.mnist import mnist
from clbench_scenarios.split.classes import from_bytes, outputs_for, tasks_of_classes


@dataclass(frozen=True, kw_only=True)
class SplitMNIST(ClassificationScenario):
    """Five pairs of MNIST digits, drawn by seed, as in van de Ven et al. 2022."""

    steps: int = 2000
    reset_optimizer: bool = False
    hidden: int = option(400, "Units in each of the two hidden layers.", ge=1)

    card = Path(__file__).with_name("split-mnist.toml")

    def curriculum(self, streams: Streams, data_dir: Path) -> Curriculum:
        train, scored, fingerprint = on_device(*mnist(data_dir, self.score_on), streams.device)
        pairs = torch.randperm(10, generator=streams.host("classes")).view(5, 2).tolist()
        return Curriculum(
            tasks_of_classes(train, scored, pairs, self.setting, from_bytes), fingerprint
        )

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        return MLP(28 * 28, [self.hidden] * 2, outputs_for(tasks))
