from dataclasses import dataclass

import torch

from clbench import FixedGates, Refused, Run, Strategy, option


@dataclass
class XdG(Strategy):
    """Context-dependent gating: each task silences its own random share of the hidden units.

    Masse et al. 2018, section 2.4. Every task keeps the same number of units.
    """

    gated: float = option(0.8, "The share of each hidden layer that is off.", ge=0, lt=1)

    needs_task_ids = True

    def setup(self, run: Run) -> None:
        live = {}
        for layer, units in run.model.hidden.items():
            kept = round(units * (1 - self.gated))
            if not kept:
                raise Refused(f"xdg.gated={self.gated} leaves none of {layer}'s {units} units")
            generators = (run.streams.host(f"gates/{layer}", task.index) for task in run.tasks)
            ranks = [torch.randperm(units, generator=generator) for generator in generators]
            live[layer] = torch.stack(ranks) < kept
        run.model.attach("xdg", FixedGates(live))
