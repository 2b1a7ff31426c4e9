from dataclasses import dataclass
from pathlib import Path

from clbench import Examples
from clbench_scenarios.datasets.digits import digits
from clbench_scenarios.permuted.base import PermutedDigits


@dataclass(frozen=True, kw_only=True)
class PDigits20(PermutedDigits):
    """20 permutations of scikit-learn's 8 x 8 digits: seconds to run, and no download."""

    n_tasks: int = 20
    steps: int = 300
    batch_size: int = 64
    learning_rate: float = 0.003
    hidden: int = 400
    dropout: float = 0.2

    card = Path(__file__).with_name("pdigits20.toml")
    pixels = 64
    brightest = 16

    def examples(self, data_dir: Path) -> tuple[Examples, Examples]:
        return digits(self.score_on)
