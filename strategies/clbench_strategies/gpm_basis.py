"""How a layer's basis M grows from R, whose columns are the layer's inputs on a task."""

import torch
from torch import Tensor


class Inputs:
    """Keeps R' until R R' is the smaller, as it soon is for a convolution's patches."""

    def __init__(self) -> None:
        self.rows: list[Tensor] = []
        self.moment: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        self.rows.append(rows.double())
        if self.moment is not None or sum(map(len, self.rows)) > rows.shape[1]:
            rows, self.rows = torch.cat(self.rows), []
            self.moment = rows.T @ rows + (0 if self.moment is None else self.moment)

    def grown(self, basis: Tensor, energy: float) -> Tensor:
        basis = basis.double()
        if self.moment is not None:
            return _grown(basis, self.moment, energy)
        # The new basis lies within the span of M and R, which may be far narrower than the layer.
        rows = torch.cat(self.rows)
        frame = torch.linalg.qr(torch.cat([basis, rows.T], 1)).Q
        rows = rows @ frame
        return frame @ _grown(frame.T @ basis, rows.T @ rows, energy)


def _grown(basis: Tensor, moment: Tensor, energy: float) -> Tensor:
    """`moment` is R R', whose eigenvalues are the squares of R's singular values."""
    rest = moment - basis @ (basis.T @ moment)
    squares, vectors = torch.linalg.eigh(rest - rest @ basis @ basis.T)
    left_out = int((squares.cumsum(0) <= (1 - energy) * moment.trace()).sum())
    return torch.cat([basis, vectors[:, left_out:].flip(1)], 1)
