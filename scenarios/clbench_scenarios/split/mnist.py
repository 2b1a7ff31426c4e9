from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from clbench import MLP, Curriculum, OptimizerName, Setting, Streams, Task, option
from clbench_scenarios.datasets.common import on_device
from clbench_scenarios.datasets.mnist import mnist
from clbench_scenarios.split.classes import from_bytes, outputs_for
from clbench_scenarios.split.order import ClassSplit

_DIGITS = tuple("0123456789")


@dataclass(frozen=True, kw_only=True)
class SplitMNIST(ClassSplit):
    """Five pairs of MNIST digits, drawn by seed, as in van de Ven et al. 2022."""

    steps: int = 2000
    reset_optimizer: bool = False
    hidden: int = option(400, "Units in each of the two hidden layers.", ge=1)

    card = Path(__file__).with_name("split-mnist.toml")

    def curriculum(self, streams: Streams, data_dir: Path) -> Curriculum:
        train, scored, fingerprint = on_device(*mnist(data_dir, self.score_on), streams.device)
        groups = self.groups(_DIGITS, streams)
        return Curriculum(self.split(train, scored, groups, from_bytes, _DIGITS), fingerprint)

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        return MLP(28 * 28, [self.hidden] * 2, outputs_for(tasks))


@dataclass(frozen=True, kw_only=True)
class SeqMNIST(SplitMNIST):
    """Five pairs of MNIST digits in order, one epoch each, as in Buzzega et al. 2020."""

    setting: Setting = "class"
    steps: int = 0
    epochs: int = 1
    batch_size: int = 10
    optimizer: OptimizerName = "sgd"
    learning_rate: float = 0.03
    reset_optimizer: bool = True
    hidden: int = 100
    shuffle: bool = False

    card = Path(__file__).with_name("seq-mnist.toml")

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        return xavier(super().build_network(tasks))


def xavier(network: nn.Module) -> nn.Module:
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
    return network
