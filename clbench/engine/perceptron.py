"""A small perceptron's loss and gradients by one kernel. On a GPU, launches set its pace."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from clbench.core.classification import Classification
from clbench.core.networks.mlp import MLP
from clbench.core.phase import Step
from clbench.core.task import Loss
from clbench.core.view import View
from clbench.engine.dropout import HashedDropout
from clbench.engine.plan import has_code_in_steps
from clbench.engine.work import Work

# Beyond these, cuBLAS's products win.
_MOST_WEIGHTS, _MOST_EXAMPLES, _MOST_CLASSES = 2**21, 1024, 64


def fused_gradients(
    work: Work, view: View, dropout: HashedDropout
) -> Callable[[Step], dict[str, Tensor]] | None:
    """Return code that sets a step's loss and gives its gradients, if the kernel can do that."""
    kernel, network = work.engine.hardware.perceptron, view.model.network
    if not kernel or not isinstance(network, MLP) or not _is_plain(work, view, network):
        return None
    layers = cast(list[nn.Linear], list(network.layers.values()))
    units, p = [view.units.get(name) for name in network.hidden], network.dropout.p
    names = [f"network.layers.{n}.{kind}" for kind in ("weight", "bias") for n in network.layers]
    trained = {name for name, part in view.model.named_parameters() if part.requires_grad}

    @torch.no_grad()
    def gradients(step: Step) -> dict[str, Tensor]:
        x = network.input_dropout(step.batch.x.flatten(1).float()).contiguous()
        weights, biases = [own.weight for own in layers], [own.bias for own in layers]
        masks = dropout.key, dropout.calls + 1, units, p
        loss, *found = kernel(x, step.batch.y.contiguous(), weights, biases, *masks)
        step.loss = Loss(loss)
        return {name: own for name, own in zip(names, found, strict=True) if name in trained}

    return gradients


def _is_plain(work: Work, view: View, network: MLP) -> bool:
    """Return whether the step is only cross-entropy on all the outputs of a stock network."""
    model, task, parameters = view.model, work.phase.task, list(view.model.parameters())
    layers, dropouts = list(network.layers.values()), (network.input_dropout, network.dropout)
    stock = (
        type(network) is MLP
        and len(layers) > 1
        and all(type(own) is nn.Linear for own in layers)
        and all(type(own) is nn.Dropout and own.training and own.p < 1 for own in dropouts)
        and len(parameters) == 2 * len(layers)
        and all(own.dtype == torch.float32 and own.is_contiguous() for own in parameters)
    )
    classes = len(parameters[-1])
    return (
        stock
        and bool(work.plan.capture and work.plan.triton)
        and not (model.modulators or work.phase.source or has_code_in_steps(work.phase, work.terms))
        and type(task).loss is Classification.loss
        and model.heads[task.index] in (None, range(classes))
        and model.open_outputs in (None, classes)
        and sum(map(torch.numel, parameters)) <= _MOST_WEIGHTS
        and work.phase.batch_size <= _MOST_EXAMPLES
        and classes <= _MOST_CLASSES
    )
