"""Compaction: work on just the sub-network that a task's fixed gates leave alive."""

import copy
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from clbench.core.model import FixedGates, Model, Modulator
from clbench.core.network import is_static

_NORMALISATION = (
    nn.modules.batchnorm._NormBase,
    nn.GroupNorm,
    nn.LayerNorm,
    nn.LocalResponseNorm,
    nn.RMSNorm,
)


Positions = dict[str, tuple[Tensor, ...]]


@dataclass
class View:
    """A model to compute with, and where its parameters lie in the whole model."""

    model: Model
    whole: Model
    positions: Positions = field(default_factory=dict)
    """An index for each parameter that was cut down. The others are shared with `whole`."""
    units: dict[str, Tensor] = field(default_factory=dict)
    """For each layer that was cut down, the numbers that its units have in `whole`."""

    def gather(self, name: str, full: Tensor) -> Tensor:
        """Return the live part of a tensor that is shaped like the whole parameter."""
        return full[self.positions[name]] if name in self.positions else full

    def expand(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return tensors shaped like the whole parameters, with zeros in the gated places."""
        full = {}
        for name, part in parts.items():
            full[name] = torch.zeros_like(self.whole.get_parameter(name))
            full[name][self.positions.get(name, ...)] = part
        return full

    @torch.no_grad()
    def write_back(self) -> None:
        for name, index in self.positions.items():
            self.whole.get_parameter(name)[index] = self.model.get_parameter(name)


def obstacle(model: Model, task: int) -> str | None:
    """Return why the live sub-network isn't the whole computation, if it isn't."""
    for modulator in model.modulators.values():
        if getattr(type(modulator), "gates", None) not in (Modulator.gates, FixedGates.gates):
            return "a gate is learned or fractional"
        if type(modulator) is not FixedGates and (list(modulator.buffers()) or not modulator.axes):
            return f"{type(modulator).__name__} has signals that no table of axes describes"
    live = live_part(model, task).units
    if not live:
        return "there are no fixed gates"
    if not all(map(len, live.values())):
        return "a layer is gated off entirely"
    if getattr(model.network, "normalises_units", False) or any(
        isinstance(part, _NORMALISATION) for part in model.modules()
    ):
        return "the network normalises its units"
    if unlisted := dict(model.named_parameters()).keys() - model.axes.keys():
        return f"the table of axes doesn't list {min(unlisted)}"
    return None


def view_of(model: Model, task: int, *, compact: bool, spare: View | None = None) -> View:
    """Return the task's live sub-network where that is exact, and else the model itself.

    A `spare` view of the unchanged model may be refilled, which is much quicker than a new copy.
    """
    if not compact or obstacle(model, task):
        return View(model, model)
    live = live_part(model, task)
    if spare and _can_refill(spare, model, live.positions):
        for name, index in live.positions.items():
            spare.model.get_parameter(name).data = model.get_parameter(name).detach()[index]
        return View(spare.model, model, live.positions, live.units)
    # deepcopy takes what it finds in this memo, so nothing full-size is copied.
    tables = [getattr(part, "axes", None) for part in model.modules()]
    gates = [part for part in model.modulators.values() if isinstance(part, FixedGates)]
    shared = *model.buffers(), model.heads, *tables, *gates
    memo: dict[int, object] = {id(part): part for part in shared}
    for name, parameter in model.named_parameters():
        memo[id(parameter)] = parameter
        if name in live.positions:
            part = parameter.detach()[live.positions[name]]
            memo[id(parameter)] = nn.Parameter(part, parameter.requires_grad)
    small = copy.deepcopy(model, memo)
    for name, modulator in model.modulators.items():
        if isinstance(modulator, FixedGates):
            del small.modulators[name]
    return View(small, model, live.positions, live.units)


def _can_refill(spare: View, model: Model, positions: Positions) -> bool:
    """Code that isn't static may keep what it derives from its weights."""
    fits = spare.whole is model and bool(positions) and spare.positions.keys() == positions.keys()
    return fits and all(map(is_static, (model.network, *model.modulators.values())))


@dataclass
class LivePart:
    """What fixed gates leave on for one task: the units of layers, and so parts of parameters."""

    units: dict[str, Tensor]
    positions: Positions


# Finding the live units makes the host wait for a GPU, so they are kept while the gates last.
_known: WeakKeyDictionary[Model, tuple[object, dict[int, LivePart]]] = WeakKeyDictionary()


def live_part(model: Model, task: int) -> LivePart:
    gates = [part for part in model.modulators.values() if isinstance(part, FixedGates)]
    if not gates:
        return LivePart({}, {})
    tables = [(table.data_ptr(), table._version) for part in gates for table in part.buffers()]
    stamp = tables, [parameter.shape for parameter in model.parameters()]
    if model not in _known or _known[model][0] != stamp:
        _known[model] = stamp, {}
    parts = _known[model][1]
    if task not in parts:
        parts[task] = _find_live_part(model, gates, task)
    return parts[task]


def _find_live_part(model: Model, modulators: list[FixedGates], task: int) -> LivePart:
    live: dict[str, Tensor] = {}
    for modulator in modulators:
        for layer, gate in modulator.gates(task).items():
            live[layer] = gate & live.get(layer, gate)
    positions, table = {}, model.axes
    for name, parameter in model.named_parameters():
        if any(axis and axis.layer in live for axis in table.get(name, ())):
            kept = [
                axis.spread(live[axis.layer]).nonzero()[:, 0]
                if axis and axis.layer in live
                else torch.arange(size, device=parameter.device)
                for axis, size in zip(table[name], parameter.shape, strict=False)
            ]
            positions[name] = torch.meshgrid(*kept, indexing="ij")
    return LivePart({layer: gate.nonzero()[:, 0] for layer, gate in live.items()}, positions)
