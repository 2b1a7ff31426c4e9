"""The thing that is trained: a network, the per-task signals attached to it, and its heads."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from clbench.core.network import Axes, Backend, Context, Network, TaskId
from clbench.errors import ClbenchError, Refused

_DROPOUT = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
# Finite, so that 0 x log(0) stays 0 in an entropy or a distillation loss.
IMPOSSIBLE_LOGIT = -1e9
_ALL_OUTPUTS = 2**31


class Modulator(nn.Module):
    """A strategy's per-task signals. Gates and inputs act on hidden layers, factors on weights."""

    axes: Mapping[str, Axes] = {}
    stabilised: bool = False
    """Whether penalties cover this module's parameters."""
    static: bool = False
    """As for a network."""

    def gates(self, task: TaskId) -> dict[str, Tensor]:
        return {}

    def inputs(self, task: TaskId) -> dict[str, Tensor]:
        return {}

    def weight_factors(self, task: int) -> dict[str, Tensor]:
        """Return factors on the network's parameters, by their full names."""
        return {}


class FixedGates(Modulator):
    """Binary gates that never change: for each layer, a boolean (tasks, units) table."""

    static = True

    def __init__(self, live: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.layers = list(live)
        for number, table in enumerate(live.values()):
            self.register_buffer(f"live{number}", table.bool())

    def gates(self, task: TaskId) -> dict[str, Tensor]:
        return {layer: live[task] for layer, live in zip(self.layers, self.buffers(), strict=True)}


class _Untold:
    """Stands in for a task id that isn't given, and refuses every use."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Refused(
            "its model uses the task's id, as a head for each task does, and only setting=task "
            "gives one at test time. Set that, or add a strategy that infers the task"
        )

    __index__ = __int__ = __float__ = __bool__ = __hash__ = __format__ = __getattr__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __str__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __mod__ = _refuse
    __truediv__ = __floordiv__ = __getitem__ = __len__ = _refuse
    __torch_function__: Any = classmethod(_refuse)  # type: ignore[arg-type]


_UNTOLD = cast(int, _Untold())


class Model(nn.Module):
    """Call it as `model(x, task_index)`; it applies that task's gates, inputs and head.

    With None for the task, anything that would need its id is refused.
    """

    head_bounds: Tensor

    def __init__(
        self, network: nn.Module, heads: Sequence[range | None], device: torch.device | None = None
    ) -> None:
        super().__init__()
        self.network = network
        self.modulators = nn.ModuleDict()
        self.backend = Backend()
        self.heads = tuple(heads)
        self.open_outputs: int | None = None
        """If set, only so many outputs compete, and the rest are `IMPOSSIBLE_LOGIT`."""
        self._one_head = len(set(heads)) == 1
        self._widest_head = max(len(head) if head else _ALL_OUTPUTS for head in heads)
        bounds = [(head.start, head.stop) if head else (0, _ALL_OUTPUTS) for head in heads]
        self.register_buffer("head_bounds", torch.tensor(bounds, device=device), persistent=False)

    @property
    def hidden(self) -> Mapping[str, int]:
        """The hidden layers' sizes. Strategies that need them are refused if there are none."""
        if not isinstance(self.network, Network) or not self.network.hidden:
            raise Refused("it needs named hidden layers, and this network declares none")
        return self.network.hidden

    @property
    def axes(self) -> dict[str, Axes]:
        """The table of axes for the whole model, by full parameter name."""
        return {
            f"{prefix}.{name}": axes
            for prefix, part in self.named_modules()
            if part is self.network or isinstance(part, Modulator)
            for name, axes in getattr(part, "axes", {}).items()
        }

    @property
    def modulated(self) -> bool:
        """Whether the task's identity changes anything before the heads."""
        return bool(self.modulators) or getattr(self.network, "reads_task", False)

    @property
    def tells_tasks_apart(self) -> bool:
        return self.modulated or not self._one_head

    def attach(self, name: str, modulator: Modulator) -> None:
        """Add per-task signals. Call it from a strategy's `setup`."""
        if name in self.modulators:
            raise Refused(f"another strategy has already attached {name!r}")
        self.modulators[name] = modulator.to(self.head_bounds.device, self._dtype())

    def _dtype(self) -> torch.dtype | None:
        return _dtype_of(self.network)

    def names_in(self, module: str) -> list[str]:
        """Return the full names of the parameters in a part, such as "network.layers"."""
        return [name for name, _ in self.get_submodule(module).named_parameters(module)]

    def stabilised(self) -> dict[str, nn.Parameter]:
        """Return the parameters that a regulariser should protect."""
        exempt = {f"network.{name}" for name in getattr(self.network, "unstabilised", ())}
        for prefix, part in self.named_modules():
            if isinstance(part, Modulator) and not part.stabilised:
                exempt.update(name for name, _ in part.named_parameters(prefix))
        return {
            name: parameter
            for name, parameter in self.named_parameters()
            if parameter.requires_grad and name not in exempt
        }

    def forward(self, x: Tensor, task: TaskId | None, phase: str = "") -> Tensor:
        if task is None:
            outputs = self._all_outputs(x, _UNTOLD, phase)
            return self._head(outputs, 0 if self._one_head else _UNTOLD)
        if isinstance(task, int):
            return self._head(self._all_outputs(x, task, phase), task)
        if not self.modulated or self._mixes_tasks():
            return self._own_heads(self._all_outputs(x, task, phase), task)
        order = task.argsort(stable=True)
        present, counts = task.unique(return_counts=True)
        groups = zip(x[order].split(counts.tolist()), present.tolist(), strict=True)
        outputs = torch.cat([self._all_outputs(group, index, phase) for group, index in groups])
        return self._own_heads(outputs[order.argsort()], task)

    def _mixes_tasks(self) -> bool:
        """Whether one pass can give each example its own task's signals."""
        kinds = map(type, self.modulators.values())
        usual = Modulator.weight_factors
        shared_weights = all(getattr(kind, "weight_factors", usual) is usual for kind in kinds)
        return shared_weights and getattr(self.network, "mixes_tasks", False)

    def under_each(self, x: Tensor, tasks: Sequence[int]) -> list[Tensor]:
        """Return the outputs for `x` as each of `tasks`, from one pass if only heads differ."""
        if self.modulated:
            return [self(x, task) for task in tasks]
        outputs = self._all_outputs(x, 0, "")
        return [self._head(outputs, task) for task in tasks]

    def _all_outputs(self, x: Tensor, task: TaskId, phase: str) -> Tensor:
        if x.is_floating_point():
            x = x.to(self._dtype() or x.dtype)
        context = Context(task, phase, backend=self.backend)
        weights: dict[str, Tensor] = {}
        for modulator in self.modulators.values():
            assert isinstance(modulator, Modulator)
            for layer, gate in modulator.gates(task).items():
                context.gates[layer] = gate * context.gates.get(layer, True)
            for layer, signal in modulator.inputs(task).items():
                context.inputs[layer] = signal + context.inputs.get(layer, 0)
            for name, factor in modulator.weight_factors(cast(int, task)).items():
                own = name.removeprefix("network.")
                weights[own] = weights.get(own, self.get_parameter(name)) * factor
        arguments = (x, context) if isinstance(self.network, Network) else (x,)
        if weights:
            return _logits(torch.func.functional_call(self.network, weights, arguments))
        return _logits(self.network(*arguments))

    def _head(self, outputs: Tensor, task: int) -> Tensor:
        head, count = self.heads[task], self.open_outputs
        if count and (closed := outputs.shape[-1] - count):
            outputs = functional.pad(outputs[..., :count], (0, closed), value=IMPOSSIBLE_LOGIT)
        return outputs if head is None else outputs[..., head.start : head.stop]

    def _own_heads(self, outputs: Tensor, tasks: Tensor) -> Tensor:
        """Give each example its own task's head, padded to the widest."""
        if self._one_head:
            return self._head(outputs, 0)
        outputs_each = outputs.shape[-1]
        bounds = self.head_bounds.to(tasks.device)[tasks].clamp(max=outputs_each)
        start, stop = bounds.view(len(tasks), *[1] * (outputs.ndim - 2), 2).split(1, -1)
        columns = start + torch.arange(min(self._widest_head, outputs_each), device=tasks.device)
        chosen = outputs.gather(-1, columns.minimum(stop - 1).expand(*outputs.shape[:-1], -1))
        return chosen.masked_fill(columns >= stop, IMPOSSIBLE_LOGIT)


def _dtype_of(module: nn.Module) -> torch.dtype | None:
    """Return its first parameter's. `parameters()` would take a twentieth of a small step."""
    for parameter in module._parameters.values():
        if parameter is not None:
            return parameter.dtype
    return next(filter(None, map(_dtype_of, module.children())), None)


def _logits(outputs: Any) -> Tensor:
    """Find the logits in what a module returns, which may be a tuple or a dictionary."""
    found = outputs
    if isinstance(outputs, Mapping):
        found = outputs.get("logits", next(iter(outputs.values())) if len(outputs) == 1 else None)
    elif isinstance(outputs, tuple | list):
        found = getattr(outputs, "logits", outputs[0])
    if not isinstance(found, Tensor):
        raise ClbenchError(
            f"The network returned a {type(outputs).__name__} without logits. Return them alone, "
            "first in a tuple, or under the key 'logits'."
        )
    return found


@contextmanager
def inference(module: nn.Module, *, dropout: bool = False) -> Iterator[None]:
    """Put a module in evaluation mode, then give each of its parts its own mode back.

    With `dropout`, dropout layers stay as they are, while batch statistics still don't move.
    """
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    _set_modes([mode for mode in modes if dropout and isinstance(mode[0], _DROPOUT)])
    try:
        yield
    finally:
        module.train(modes[0][1])
        _set_modes(modes)


def start_training(module: nn.Module) -> None:
    """Let a module's own `train` set its modes. Parts that are in evaluation mode stay so."""
    evaluated = [(part, False) for part in module.modules() if not part.training]
    module.train()
    _set_modes(evaluated)


def _set_modes(modes: Sequence[tuple[nn.Module, bool]]) -> None:
    for part, training in modes:
        if part.training != training:
            part.training = training
