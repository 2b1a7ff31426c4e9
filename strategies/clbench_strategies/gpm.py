from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from clbench import (
    LSTM,
    SGD,
    Edit,
    Mask,
    Phase,
    Refused,
    Run,
    Step,
    Strategy,
    Term,
    Trace,
    inference,
    option,
    state,
)
from clbench_strategies.gpm_basis import Inputs
from clbench_strategies.layer_inputs import layer_inputs
from clbench_strategies.weight_masks import hold_statistics, own_head

_AT_ONCE = 50


@dataclass
class GPM(Strategy):
    """Gradient projection memory: change no layer along the inputs that past tasks gave it.

    Saha et al. 2021. With M a layer's basis, and R its inputs (or patches) on a finished task:

        a gradient G becomes G - G M M'
        M gains the leading singular vectors of R - M M' R, until |M' R|^2 >= energy x |R|^2

    Biases and normalisation learn only in the first task. A task's own head isn't projected.
    """

    energy: float = option(
        0.99,
        "The share of a layer's inputs, by their squares, that its basis spans.",
        ge=0,
        lt=1,
        grid=(0.9, 0.95, 0.97, 0.99, 0.995),
    )
    first_energy: float = option(0.95, "The same for the first layer.", ge=0, lt=1)
    examples: int = option(300, "The examples that a task adds to the bases.", ge=1)
    bases: dict[str, Tensor] = state(dict)
    """M for each weight, with orthonormal columns."""
    frozen: list[str] = state(list)
    """The network's other parameters that have been trained."""

    def setup(self, run: Run) -> None:
        for layer in run.model.modules():
            if isinstance(layer, LSTM | nn.RNNBase | nn.RNNCellBase):
                raise Refused("it projects linear and convolutional layers, not recurrent ones")

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        if not run.visit:
            return
        frozen = {name: torch.zeros_like(run.model.get_parameter(name)) for name in self.frozen}
        yield Mask(frozen | own_head(run.model, phase.task))
        spans = {name: Span(basis) for name, basis in self.bases.items()}
        if run.fast and not (run.combined or phase.weight_decay or _ties_weights(run.model)):
            through_inputs = ThroughInputs(spans)
            yield Edit(through_inputs.watch, through_inputs.project, static=True)
        else:
            yield Edit(gradients=partial(_project, spans), static=True)
        optimizer = phase.optimizer
        if not isinstance(optimizer, SGD) or (optimizer.momentum and phase.carry_optimizer):
            # Adam scales each element by itself, which turns a step back toward the basis.
            start = {name: run.model.get_parameter(name).detach().clone() for name in spans}
            yield Edit(after=partial(_project_change, spans, start), static=True)

    @torch.no_grad()
    def consolidate(self, run: Run, phase: Phase, trace: Trace) -> None:
        model, task, inputs = run.model, phase.task, defaultdict[str, Inputs](Inputs)
        trained = {name for name in trace.displacement if name.startswith("network.")}
        shared = trained - own_head(model, task).keys()
        with inference(model):
            predict = partial(model, task=task.index)
            x = task.sample(self.examples, run.generator("bases"), predict).x
            for part in x.split(_AT_ONCE):
                for name, read in layer_inputs(model, part, task.index, (nn.Linear, nn.Conv2d)):
                    if (weight := f"{name}.weight") in shared:
                        inputs[weight].add(_rows(model.get_submodule(name), read))
        for number, (name, own) in enumerate(inputs.items()):
            unit = model.get_parameter(name)[0]
            basis = self.bases.get(name, unit.new_zeros(unit.numel(), 0))
            grown = own.grown(basis, self.energy if number else self.first_energy)
            self.bases[name] = grown.to(unit.dtype)
        self.frozen = sorted({*self.frozen, *shared} - self.bases.keys())
        hold_statistics(model)


def _ties_weights(model: nn.Module) -> bool:
    return len(list(model.named_parameters(remove_duplicate=False))) > len(list(model.parameters()))


def _rows(layer: nn.Module, x: Tensor) -> Tensor:
    """Return a row for each input vector or patch that one of the layer's units reads."""
    if isinstance(layer, nn.Conv2d):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        x = functional.pad(x, layer._reversed_padding_repeated_twice, mode)
        x = functional.unfold(x, layer.kernel_size, layer.dilation, 0, layer.stride).mT
    return x.reshape(-1, layer.get_parameter("weight")[0].numel())


class Span:
    """Takes from rows their part within a basis."""

    def __init__(self, basis: Tensor) -> None:
        size, rank = basis.shape
        # Columns of zeros give other seeds and later tasks the same shapes, so that they stack.
        padded = max(32, 1 << (rank - 1).bit_length())
        if 2 * padded < size:
            self.factors = [
                basis := functional.pad(basis, (0, padded - rank)),
                basis.T.contiguous(),
            ]
        else:
            self.factors = [basis @ basis.T]

    def within(self, rows: Tensor) -> Tensor:
        for factor in self.factors:
            rows = rows @ factor
        return rows

    def part_of(self, like_weight: Tensor) -> Tensor:
        return self.within(like_weight.flatten(1)).view(like_weight.shape)


def _project(spans: dict[str, Span], step: Step) -> None:
    for name in filter(step.gradients.__contains__, spans):
        step.gradients[name] -= spans[name].part_of(step.gradients[name])


def _project_change(spans: dict[str, Span], start: dict[str, Tensor], step: Step) -> None:
    for name, span in spans.items():
        weight = step.model.get_parameter(name)
        weight.sub_(span.part_of(weight - start[name]))


class ThroughInputs:
    """The same projection, for less: G = d' x, so G M M' = d' (x M M'), and a batch has few rows.

    It holds only if nothing but the layer's own backward pass adds to G.
    """

    def __init__(self, spans: dict[str, Span]) -> None:
        self.spans, self.hooks = spans, ExitStack()
        self.passes: list[tuple[str, Tensor, Tensor]] = []

    def watch(self, step: Step) -> None:
        for name in self.spans:
            layer = step.model.get_submodule(name.removesuffix(".weight"))
            if type(layer) is nn.Linear:
                self.hooks.enter_context(layer.register_forward_hook(partial(self._note, name)))

    def _note(self, name: str, layer: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> None:
        if y.requires_grad:
            y.register_hook(lambda d: self.passes.append((name, inputs[0].detach(), d)))

    def project(self, step: Step) -> None:
        self.hooks.close()
        passes, self.passes, spans = self.passes, [], dict(self.spans)
        names = [name for name, _, _ in passes]
        for name, x, d in passes:
            if names.count(name) == 1 and x.ndim == 2 and 2 * len(x) < d.shape[1]:
                step.gradients[name].addmm_(d.T, spans.pop(name).within(x), alpha=-1)
        _project(spans, step)
