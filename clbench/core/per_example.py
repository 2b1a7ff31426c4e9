"""Sums over a batch of |per-example gradient| ^ power, without a pass per example if possible."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from clbench.core.task import Batch

Values = Callable[[Batch], Tensor]
"""Runs the model, and returns (examples, k) values. The results for the k columns are summed."""

_EXAMPLES_IN_CACHE = 8


def powered_gradients(
    model: nn.Module, names: Sequence[str], batch: Batch, values: Values, power: float
) -> dict[str, Tensor]:
    """Linear and convolutional layers take one pass over the batch; the rest, one per example."""
    totals = _from_layers(model, names, batch, values, power)
    if rest := {name: model.get_parameter(name) for name in names if name not in totals}:
        totals |= {name: torch.zeros_like(parameter) for name, parameter in rest.items()}
        for example in range(len(batch.x)):
            for value in values(_single(batch, example))[0]:
                found = torch.autograd.grad(
                    value, list(rest.values()), retain_graph=True, materialize_grads=True
                )
                for name, gradient in zip(rest, found, strict=True):
                    totals[name] += gradient.abs() ** power
    return totals


def _single(batch: Batch, example: int) -> Batch:
    parts = {field.name: getattr(batch, field.name) for field in fields(batch)}
    rows = {name: p[example : example + 1] for name, p in parts.items() if isinstance(p, Tensor)}
    return replace(batch, **rows)


def _from_layers(
    model: nn.Module, names: Sequence[str], batch: Batch, values: Values, power: float
) -> dict[str, Tensor]:
    """An example's gradient for a layer that is used once is its (output gradient x input)."""
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in names}
    layers = {layer for layer in owners.values() if _factorises(layer)}
    if not layers:
        return {}
    calls: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def remember(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        calls[layer] = inputs[0].detach(), output
        return output.clone()  # In-place activations must not overwrite what is remembered.

    handles = [layer.register_forward_hook(remember) for layer in layers]
    try:
        columns = values(batch)
    finally:
        for handle in handles:
            handle.remove()
    uses = _count_uses(columns)
    usable = {
        name: layer
        for name, layer in owners.items()
        if layer in calls
        and uses.get(id(model.get_parameter(name))) == 1
        and len(calls[layer][0]) == len(batch.x)
        and calls[layer][0].ndim == (4 if isinstance(layer, nn.Conv2d) else 2)
    }
    totals = {n: torch.zeros_like(model.get_parameter(n)) for n in names if n in usable}
    used = list(dict.fromkeys(usable.values()))
    for column in columns.sum(0) if used else ():
        deltas = torch.autograd.grad(column, [calls[layer][1] for layer in used], retain_graph=True)
        for name, layer in usable.items():
            x, delta = calls[layer][0], deltas[used.index(layer)]
            if name.endswith(".bias"):
                totals[name] += (delta.reshape(*delta.shape[:2], -1).sum(2).abs() ** power).sum(0)
            else:
                totals[name] += _for_weight(layer, x, delta, power)
    # Parameters that the values don't depend on, such as other tasks' columns.
    idle = [name for name in names if id(model.get_parameter(name)) not in uses]
    return totals | {name: torch.zeros_like(model.get_parameter(name)) for name in idle}


def _factorises(layer: nn.Module) -> bool:
    if type(layer) is nn.Conv2d:
        plain_padding = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        return layer.groups == 1 and plain_padding
    return type(layer) is nn.Linear


def _for_weight(layer: Any, x: Tensor, delta: Tensor, power: float) -> Tensor:
    if isinstance(layer, nn.Linear):
        return (delta.abs() ** power).T @ x.abs() ** power
    at_once = _EXAMPLES_IN_CACHE if x.is_cpu else len(x)
    parts = zip(x.split(at_once), delta.split(at_once), strict=True)
    total: Any = sum(
        (d.flatten(2) @ _patches(layer, p)).abs_().pow_(power).sum(0) for p, d in parts
    )
    return total.unflatten(1, (*layer.kernel_size, -1)).movedim(-1, 1)


def _patches(layer: Any, x: Tensor) -> Tensor:
    """Return (examples, positions, taps x channels), several times faster than `unfold` would."""
    down, across = layer.padding
    x = functional.pad(x.movedim(1, -1), (0, 0, across, across, down, down)).contiguous()
    for axis, (size, gap) in enumerate(zip(layer.kernel_size, layer.dilation, strict=True)):
        x = x.unfold(1 + axis, gap * (size - 1) + 1, layer.stride[axis])[..., ::gap]
    return x.movedim(3, -1).flatten(3).flatten(1, 2)


def _count_uses(result: Tensor) -> dict[int, int]:
    """Count the edges into each parameter, by its id, in the graph behind `result`."""
    uses: dict[int, int] = {}
    waiting: list[Any] = [result.grad_fn] if result.grad_fn else []
    seen = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if hasattr(node, "variable"):
                uses[id(node.variable)] = uses.get(id(node.variable), 0) + 1
            elif node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return uses
