from dataclasses import dataclass

import torch
from torch import Tensor, nn

from clbench import Modulator, Run, Strategy, TaskId, Units, option


@dataclass
class ContextSignal(Strategy):
    """A one-hot signal of the task, projected onto each hidden layer by trainable weights.

    Masse et al. 2018, section 2.2. On a recurrent network it is their rule cue.
    """

    height: float = option(1.0, "The value of the signal's active unit.", gt=0)
    spread: float = option(0.0, "Weights start within +- this; 0 means 1/sqrt(tasks).", ge=0)
    stabilised: bool = option(False, "Whether penalties cover these weights.")

    needs_task_ids = True

    def setup(self, run: Run) -> None:
        run.model.attach("context", Projection(run, self))


class Projection(Modulator):
    static = True

    def __init__(self, run: Run, signal: ContextSignal) -> None:
        super().__init__()
        self.height, self.stabilised = signal.height, signal.stabilised
        self.rows, self.axes = nn.ParameterDict(), {}
        spread = signal.spread or len(run.tasks) ** -0.5
        for layer, units in run.model.hidden.items():
            blocks = getattr(run.model.network, "input_blocks", 1)
            self.rows[layer] = torch.empty(len(run.tasks), blocks * units).uniform_(-spread, spread)
            self.axes |= {f"rows.{layer}": (None, Units(layer, blocks))}

    def inputs(self, task: TaskId) -> dict[str, Tensor]:
        return {layer: self.height * rows[task] for layer, rows in self.rows.items()}
