from collections.abc import Iterator
from dataclasses import dataclass

import torch

from clbench import Edit, Phase, Run, Step, Term
from clbench_strategies.buffer import Buffered

_EPSILON = 1e-7


@dataclass
class AGEM(Buffered):
    """Averaged gradient episodic memory: take no step that raises the loss on stored examples.

    Chaudhry et al. 2019. With r the gradient on stored examples, a gradient g for which g.r < 0
    becomes g - r (g.r) / (r.r).
    """

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        generator = run.generator("agem")

        def project(step: Step) -> None:
            loss = self.stored_loss(step.model, phase, generator)
            parameters = [step.model.get_parameter(name) for name in step.gradients]
            reference = torch.autograd.grad(loss, parameters, materialize_grads=True)
            pairs = list(zip(step.gradients.values(), reference, strict=True))
            overlap = torch.stack([(g * r).sum() for g, r in pairs]).sum()
            length = torch.stack([r.square().sum() for r in reference]).sum()
            for g, r in pairs:
                g.addcmul_(r, overlap.clamp(max=0) / (length + _EPSILON), value=-1)

        if self.has_examples():
            yield Edit(gradients=project, static=phase.augments_statically)
