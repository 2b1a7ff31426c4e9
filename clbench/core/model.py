"""The thing that is trained: a network, the per-task signals attached to it, and its heads."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from clbench.core.network import Axes, Context, Network, TaskId
from clbench.errors import Refused

_DROPOUT = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
# Finite, so that 0 x log(0) stays 0 in an entropy or a distillation loss.
_IMPOSSIBLE_LOGIT = -1e9


class Modulator(nn.Module):
    """A strategy's per-task signals for hidden layers. Gates multiply and inputs add."""

    axes: Mapping[str, Axes] = {}
    stabilised: bool = False
    """Whether penalties cover this module's parameters."""
    static: bool = False
    """As for a network."""

    def gates(self, task: TaskId) -> dict[str, Tensor]:
        return {}

    def inputs(self, task: TaskId) -> dict[str, Tensor]:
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


class Model(nn.Module):
    """Call it as `model(x, task_index)`; it applies that task's gates, inputs and head."""

    def __init__(self, network: nn.Module, heads: Sequence[range | None]) -> None:
        super().__init__()
        self.network = network
        self.modulators = nn.ModuleDict()
        self.heads = tuple(heads)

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

    def attach(self, name: str, modulator: Modulator) -> None:
        """Add per-task signals. Call it from a strategy's `setup`."""
        if name in self.modulators:
            raise Refused(f"another strategy has already attached {name!r}")
        like = next(self.network.parameters())
        self.modulators[name] = modulator.to(like.device, like.dtype)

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

    def forward(self, x: Tensor, task: TaskId, phase: str = "") -> Tensor:
        if isinstance(task, int):
            return self._head(self._all_outputs(x, task, phase), task)
        if not self.modulated or getattr(self.network, "mixes_tasks", False):
            return self._own_heads(self._all_outputs(x, task, phase), task)
        order = task.argsort(stable=True)
        present, counts = task.unique(return_counts=True)
        groups = zip(x[order].split(counts.tolist()), present.tolist(), strict=True)
        outputs = torch.cat([self._all_outputs(group, index, phase) for group, index in groups])
        return self._own_heads(outputs[order.argsort()], task)

    def under_each(self, x: Tensor, tasks: Sequence[int]) -> list[Tensor]:
        """Return the outputs for `x` as each of `tasks`, from one pass if only heads differ."""
        if self.modulated:
            return [self(x, task) for task in tasks]
        outputs = self._all_outputs(x, 0, "")
        return [self._head(outputs, task) for task in tasks]

    def _all_outputs(self, x: Tensor, task: TaskId, phase: str) -> Tensor:
        if x.is_floating_point():
            x = x.to(next(self.network.parameters()).dtype)
        if not isinstance(self.network, Network):
            return self.network(x)
        context = Context(task, phase)
        for modulator in self.modulators.values():
            assert isinstance(modulator, Modulator)
            for layer, gate in modulator.gates(task).items():
                context.gates[layer] = gate * context.gates.get(layer, True)
            for layer, signal in modulator.inputs(task).items():
                context.inputs[layer] = signal + context.inputs.get(layer, 0)
        return self.network(x, context)

    def _head(self, outputs: Tensor, task: int) -> Tensor:
        head = self.heads[task]
        return outputs if head is None else outputs[..., head.start : head.stop]

    def _own_heads(self, outputs: Tensor, tasks: Tensor) -> Tensor:
        """Give each example its own task's head, padded to the widest."""
        if not any(self.heads):
            return outputs
        heads = [head or range(outputs.shape[-1]) for head in self.heads]
        bounds = torch.tensor([[head.start, head.stop] for head in heads], device=tasks.device)
        start, stop = bounds[tasks].view(len(tasks), *[1] * (outputs.ndim - 2), 2).split(1, -1)
        columns = start + torch.arange(max(map(len, heads)), device=tasks.device)
        chosen = outputs.take_along_dim(columns.minimum(stop - 1), dim=-1)
        return chosen.masked_fill(columns >= stop, _IMPOSSIBLE_LOGIT)


@contextmanager
def inference(module: nn.Module, *, dropout: bool = False) -> Iterator[None]:
    """Put a module in evaluation mode, then give each of its parts its own mode back.

    With `dropout`, dropout layers stay as they are, while batch statistics still don't move.
    """
    modes = [(part, part.training) for part in module.modules()]
    for part, training in modes:
        part.training = training and dropout and isinstance(part, _DROPOUT)
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training
