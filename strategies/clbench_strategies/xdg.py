from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from clbench import FixedGates, Refused, Run, Strategy, option


@dataclass
class XdG(Strategy):
    """Context-dependent gating: each task silences its own random share of the hidden units.

    Masse et al. 2018, section 2.4.
    """

    gated: float = option(0.8, "The share of each hidden layer that is off.", ge=0, lt=1)
    draw: Literal["exact", "independent"] = option(
        "exact",
        "Gate exactly that share, or each unit by chance, as the authors' code does.",
        neutral="exact",
    )

    needs_task_ids = True

    def setup(self, run: Run) -> None:
        live = {}
        for layer, units in run.model.hidden.items():
            generators = (run.streams.host(f"gates/{layer}", task.index) for task in run.tasks)
            live[layer] = torch.stack([self._live(units, generator) for generator in generators])
            if not live[layer].any(1).all():
                raise Refused(f"xdg.gated={self.gated} leaves none of {layer}'s {units} units")
        run.model.attach("xdg", FixedGates(live))

    def _live(self, units: int, generator: torch.Generator) -> Tensor:
        if self.draw == "independent":
            return torch.rand(units, generator=generator) >= self.gated
        return torch.randperm(units, generator=generator) < round(units * (1 - self.gated))
