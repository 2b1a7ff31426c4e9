"""What a network tells the harness about itself, and what it is told about the task."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

TaskId = int | Tensor
"""One task's index for a whole batch, or a tensor with one for each example."""


@dataclass(frozen=True)
class Units:
    """A tensor axis that runs over a hidden layer's units, laid out as (blocks, units, span).

    An LSTM stacks its four gates, so `blocks` is 4. Flattening a convolution's output gives each
    channel a `span` of pixels.
    """

    layer: str
    blocks: int = 1
    span: int = 1

    def spread(self, per_unit: Tensor) -> Tensor:
        """Repeat one value per unit into one value per position on the axis."""
        return per_unit.repeat_interleave(self.span).repeat(self.blocks)


Axes = tuple[Units | None, ...]
"""For each leading axis of a parameter, its hidden layer, or None. Later axes have none."""


class Backend:
    """How the engine wants a network's own operations done. This one is plain PyTorch."""

    eager: bool = True
    """False in a captured step, where `forward` must not read a tensor's values into Python."""

    def rectify(self, layer: str, preactivation: Tensor, dropout: nn.Module) -> Tensor:
        """Apply ReLU and then dropout to a hidden layer."""
        return dropout(preactivation.relu())


@dataclass
class Context:
    """The per-task signals of one forward pass. A network applies them to each hidden layer."""

    task: TaskId = 0
    """Using it while scoring is refused, unless the scenario's setting gives task ids."""
    phase: str = ""
    """The name of the phase being trained; empty when the network is scored."""
    gates: dict[str, Tensor] = field(default_factory=dict)
    inputs: dict[str, Tensor] = field(default_factory=dict)
    activity: dict[str, Tensor] = field(default_factory=dict)
    """Filled by `gate` with each hidden layer's output, for lateral connections."""
    backend: Backend = field(default_factory=Backend)

    def drive(self, layer: str, preactivation: Tensor) -> Tensor:
        """Add the layer's additive input, before its nonlinearity. Units lie on axis 1."""
        if layer not in self.inputs:
            return preactivation
        return preactivation + aligned(self.inputs[layer], preactivation)

    def gate(self, layer: str, output: Tensor) -> Tensor:
        """Multiply the layer's output by its gate. Units lie on axis 1."""
        if layer in self.gates:
            output = output * aligned(self.gates[layer], output)
        self.activity[layer] = output
        return output


def aligned(signal: Tensor, like: Tensor) -> Tensor:
    """Give a signal per unit, or per example and unit, the axes of a layer's activity."""
    signal = signal[None] if signal.ndim == 1 else signal
    return signal.reshape(*signal.shape, *[1] * (like.ndim - signal.ndim))


class Network(nn.Module):
    """A module with named hidden layers, called as `network(x, context)`, batch first.

    `forward` must take its sizes from its parameters, since compaction shrinks them. A plain
    `nn.Module`, called as `module(x)`, trains too, but densely and without gates.
    """

    hidden: Mapping[str, int] = {}
    """The number of units in each hidden layer, from input to output."""
    axes: Mapping[str, Axes] = {}
    """For each parameter by name, the layers that its axes belong to."""
    input_blocks: int = 1
    """How many additive inputs each unit takes: four for an LSTM cell."""
    unstabilised: frozenset[str] = frozenset()
    """Parameters that penalties leave alone, such as a critic's."""
    reads_task: bool = False
    """Whether `forward` looks at `context.task`."""
    mixes_tasks: bool = False
    """Whether `forward` accepts gates and inputs that have a row for each example."""
    static: bool = False
    """Whether `forward` always does the same tensor operations, so it can be captured and stacked.

    A subclass must declare it again.
    """
    reads_values: bool = False
    """Whether `forward` has short cuts for `context.backend.eager`, which on a CPU beat capture."""
    normalises_units: bool = False
    """Whether `forward` normalises across units other than through a `torch.nn` layer."""


def is_static(module: nn.Module) -> bool:
    """Return whether a module declares itself `static`, or is made of PyTorch's own layers.

    A class's declaration covers the parts that come from its own package. An instance's covers all,
    or, if it is a package's name, the parts from that package.
    """
    return not has_hooks(module) and _declared(module, {"torch"})


def has_hooks(module: nn.Module) -> bool:
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    parts = [*module.modules(), *module.parameters()]
    return any(getattr(part, kind, None) for part in parts for kind in kinds)


def _declared(module: nn.Module, trusted: set[str]) -> bool:
    if isinstance(own := vars(module).get("static"), str):
        trusted = trusted | {own}
    elif own is not None:
        return own is True
    package = type(module).__module__.partition(".")[0]
    declared = vars(type(module)).get("static", package in trusted)
    if declared is not True or "forward" in vars(module):
        return False
    return all(_declared(part, trusted | {package}) for part in module.children())
