from dataclasses import dataclass

import torch
from torch import Tensor

from clbench import Classification, Diverged, Run, option, require_memory
from clbench_strategies.closed_form import ClosedForm


@dataclass
class SLDA(ClosedForm):
    """Streaming linear discriminant analysis (Hayes and Kanan 2020). It takes no gradient.

    With N examples, class means mu_k and their counts n_k:
        Sigma = (sum h h' - sum n_k mu_k mu_k') / N
        w_k = ((1 - shrinkage) Sigma + shrinkage I)^-1 mu_k,    b_k = -mu_k . w_k / 2
    """

    shrinkage: float = option(1e-4, "Draws the covariance toward the identity.", ge=0, le=1)

    def setup(self, run: Run) -> None:
        super().setup(run)
        size = self.sums.shape[1]
        require_memory(4 * 8 * size**2, f"the covariance of {size:,} inputs")
        self.products = self.sums.new_zeros(size, size)

    def accumulate(self, h: Tensor) -> None:
        h = h.double()
        self.products.addmm_(h.T, h)

    def solve(self, run: Run, task: Classification) -> tuple[Tensor, Tensor]:
        means, share = self.means(), (1 - self.shrinkage) / int(self.readout.counts.sum())
        shrunk = torch.addmm(self.products, self.sums.T, means, beta=share, alpha=-share)
        shrunk.diagonal().add_(self.shrinkage)
        factor, failed = torch.linalg.cholesky_ex(shrunk)
        if failed:
            raise Diverged(f"The covariance is singular on {task.name}. Raise slda.shrinkage.")
        weights = torch.cholesky_solve(means.T, factor).T
        return weights, -(means * weights).sum(1) / 2
