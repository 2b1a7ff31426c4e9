from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from clbench import Classification, Diverged, Run, option, require_memory
from clbench_strategies.closed_form import BATCH_SIZE, ClosedForm

_RIDGES = [10.0**power for power in range(-8, 9)]
_EXAMPLES_FOR_THE_CHOICE = 5000
_WIDEST_IN_FLOAT64 = 4096
_PANEL = 1000


@dataclass
class RanPAC(ClosedForm):
    """Random projections and ridge regression (McDonnell et al. 2023), without the first adapters.

        h = ReLU(f P), with P standard normal;    G = sum h h';    C = sum h y', with y one-hot
        W = (G + ridge I)^-1 C
    After each task the ridge is chosen anew, by squared error on a fifth of that task.
    """

    width: int = option(10_000, "The number of random features; 0 uses f itself.", ge=0)
    ridge: float = option(0.0, "A fixed ridge; 0 chooses among 1e-8 to 1e8.", ge=0)

    small_settings: ClassVar[Mapping[str, Any]] = {"width": 100}

    def projection(self, size: int) -> nn.Module:
        width = self.width or size
        require_memory(4 * width * (size + 4 * width), f"a ridge regression on {width:,} features")
        return RandomFeatures(size, self.width) if self.width else nn.Identity()

    def setup(self, run: Run) -> None:
        super().setup(run)
        width = self.sums.shape[1]
        like = self.sums if width <= _WIDEST_IN_FLOAT64 else self.readout.weight
        # G is symmetric, so only its lower triangle is kept, in panels of rows.
        self.panels = [
            like.new_zeros(len(rows), rows.stop)
            for rows in (range(width)[start : start + _PANEL] for start in range(0, width, _PANEL))
        ]

    def accumulate(self, h: Tensor) -> None:
        h = h.to(self.panels[0].dtype)
        for panel, rows in zip(self.panels, h.T.split(_PANEL), strict=True):
            panel.addmm_(rows, h[:, : panel.shape[1]])

    def solve(self, run: Run, task: Classification) -> tuple[Tensor, float]:
        gram = self.panels[0].new_zeros([self.sums.shape[1]] * 2)
        for panel, rows in zip(self.panels, gram.split(_PANEL), strict=True):
            rows[:, : panel.shape[1]] = panel
        rounding = torch.finfo(gram.dtype).eps * float(gram.trace())
        gram.diagonal().add_(self.ridge or self._chosen_ridge(run, task, least=rounding))
        factor, failed = torch.linalg.cholesky_ex(gram)
        if failed:
            raise Diverged(f"ranpac.ridge is too small for {task.name}. Try {10 * rounding:.0e}.")
        return torch.cholesky_solve(self.sums.T.to(gram.dtype), factor).T, 0.0

    def _chosen_ridge(self, run: Run, task: Classification, least: float) -> float:
        """One eigendecomposition, over examples or features as is smaller, serves every ridge."""
        order = torch.randperm(len(task.train), generator=run.generator("ridge"), device=run.device)
        drawn = task.train.subset(order[:_EXAMPLES_FOR_THE_CHOICE])
        h = torch.cat([self.features(batch.x) for batch in task.batches(drawn, BATCH_SIZE)])
        h, fitted = h.to(self.panels[0].dtype), max(1, 4 * len(h) // 5)
        y = nn.functional.one_hot(drawn.labels).to(h.dtype)
        a, held = h[:fitted], h[fitted:]
        if fitted < a.shape[1]:
            values, vectors = torch.linalg.eigh(a @ a.T)
            left, right = held @ a.T @ vectors, vectors.T @ y[:fitted]
        else:
            values, vectors = torch.linalg.eigh(a.T @ a)
            left, right = held @ vectors, vectors.T @ (a.T @ y[:fitted])

        def error(ridge: float) -> float:
            return float((left / (values.relu() + ridge) @ right - y[fitted:]).square().sum())

        return min((max(ridge, least) for ridge in _RIDGES), key=error)


class RandomFeatures(nn.Module):
    projection: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("projection", torch.randn(size, width))

    def forward(self, f: Tensor) -> Tensor:
        return (f @ self.projection).relu()
