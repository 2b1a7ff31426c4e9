from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from torch.nn import functional

from clbench import Classification, Run, option
from clbench_strategies.closed_form import ClosedForm


@dataclass
class NCM(ClosedForm):
    """The nearest class mean, as in SimpleCIL (Zhou et al. 2023). It takes no gradient.

    By cosine, class k scores h . mu_k / |mu_k|. By distance, it scores h . mu_k - |mu_k|^2 / 2.
    """

    distance: Literal["cosine", "euclidean"] = option("cosine", "How means are compared.")

    def solve(self, run: Run, task: Classification) -> tuple[Tensor, Tensor | float]:
        means = self.means()
        if self.distance == "cosine":
            return functional.normalize(means), 0.0
        return means, -means.square().sum(1) / 2
