from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from clbench import Examples, OptimizerName, Task
from clbench_scenarios.datasets.mnist import mnist
from clbench_scenarios.permuted.base import PermutedDigits


@dataclass(frozen=True, kw_only=True)
class PMNIST10Small(PermutedDigits):
    """Ten permutations on 784-100-100 without biases: Saha et al. 2021, and Kang et al. 2022."""

    n_tasks: int = 10
    steps: int = 0
    epochs: int = 5
    batch_size: int = 10
    optimizer: OptimizerName = "sgd"
    learning_rate: float = 0.01
    hidden: int = 100
    dropout: float = 0.0
    standardise: bool = True
    output_bias: bool = False

    card = Path(__file__).with_name("pmnist10-small.toml")
    pixels = 784
    brightest = 255

    def examples(self, data_dir: Path) -> tuple[Examples, Examples]:
        train, scored = mnist(data_dir, self.score_on)
        if self.score_on == "test":  # The authors' code never trains on the first tenth.
            train = train.subset(torch.arange(len(train) // 10, len(train)))
        return train, scored

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        network = super().build_network(tasks)
        for layer in ("hidden1", "hidden2"):
            network.get_parameter(f"layers.{layer}.bias").requires_grad_(False)
        return network
