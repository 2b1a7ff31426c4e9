from dataclasses import dataclass

import torch

from clbench import FixedGates, Refused, Run, Strategy, option


@dataclass
class Split(Strategy):
    """Split the network into disjoint parts, which the tasks use in rotation.

    Masse et al. 2018, section 2.3. Unit i is on when i mod parts equals task mod parts.
    """

    parts: int = option(5, "The number of sub-networks.", ge=1)

    needs_task_ids = True

    def setup(self, run: Run) -> None:
        if (narrowest := min(run.model.hidden.values())) < self.parts:
            raise Refused(f"a layer of {narrowest} units has no room for {self.parts} parts")
        turn = torch.arange(len(run.tasks))[:, None] % self.parts
        live = {
            layer: torch.arange(units) % self.parts == turn
            for layer, units in run.model.hidden.items()
        }
        run.model.attach("split", FixedGates(live))
