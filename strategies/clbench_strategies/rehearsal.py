from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from clbench import Buffer, Drawn, Edit, ExtraLoss, Phase, Run, Step, Strategy, Term, option


@dataclass
class Rehearsal(Strategy):
    """What `er`, `der` and their kin share: a reservoir, which is fed after every step.

    So the current task is replayed too. A draw is without replacement, and is augmented afresh.
    """

    buffer: int = option(500, "Examples stored in all.", ge=0)
    replayed: int = option(0, "Stored examples in each draw; 0 means the batch size.", ge=0)

    @abstractmethod
    def loss(self, step: Step, draw: Callable[[], Drawn]) -> Tensor:
        """Return what is added to the loss of the step's own examples."""

    def extras(self, step: Step) -> dict[str, Tensor]:
        """Return what is stored with the step's examples."""
        return {}

    def setup(self, run: Run) -> None:
        self.memory = Buffer(run, self.buffer)

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        if not self.buffer:
            return
        size = self.replayed or phase.batch_size
        draw = self.memory.drawing(phase, size, run.generator("replay"))
        offer = self.memory.offering(phase, run.generator("reservoir"))

        def loss(step: Step) -> Tensor:
            return self.loss(step, draw) if self.memory.stored else step.outputs.new_zeros(())

        yield ExtraLoss(loss, static=phase.augments_statically, shares_pass=True)
        yield Edit(after=lambda step: offer(step, **self.extras(step)), static=True)
