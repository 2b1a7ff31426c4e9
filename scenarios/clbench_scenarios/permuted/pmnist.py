from dataclasses import dataclass
from pathlib import Path

from clbench import Examples, OptimizerName
from clbench_scenarios.datasets.mnist import mnist
from clbench_scenarios.permuted.base import PermutedDigits


@dataclass(frozen=True, kw_only=True)
class PMNIST100(PermutedDigits):
    """100 permutations of MNIST, as in Masse et al. 2018."""

    steps: int = 3906
    batch_size: int = 256
    optimizer: OptimizerName = "masse-adam"
    output_bias: bool = False

    card = Path(__file__).with_name("pmnist100.toml")
    pixels = 784
    brightest = 255

    def examples(self, data_dir: Path) -> tuple[Examples, Examples]:
        return mnist(data_dir, self.score_on)


@dataclass(frozen=True, kw_only=True)
class PMNIST500(PMNIST100):
    """500 permutations of MNIST, as in Masse et al. 2018, figure S2."""

    n_tasks: int = 500
    full_row_every: int = 10

    card = Path(__file__).with_name("pmnist500.toml")


@dataclass(frozen=True, kw_only=True)
class PMNIST5Small(PMNIST100):
    """Five permutations on a 30-30-10 network with SGD: Schwarz et al. 2018, supplement A."""

    n_tasks: int = 5
    steps: int = 10_000
    batch_size: int = 32
    optimizer: OptimizerName = "sgd"
    learning_rate: float = 0.1
    hidden: int = 30
    dropout: float = 0.0
    output_bias: bool = True

    card = Path(__file__).with_name("pmnist5-small.toml")
