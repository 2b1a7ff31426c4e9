"""The networks that a user can choose for their own data."""

import copy
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from clbench import (
    MLP,
    Classification,
    ClassificationScenario,
    ClbenchError,
    ConvNet,
    Model,
    Task,
    import_named,
    inference,
    option,
    unknown,
)
from clbench_scenarios.split.classes import outputs_for

BuiltIn = Literal["linear", "mlp", "conv", "resnet18"]
NetworkChoice = BuiltIn | str | nn.Module | Callable[..., nn.Module]

_CHANNELS = (32, 64, 64)


@dataclass(frozen=True, kw_only=True)
class ChosenNetwork(ClassificationScenario):
    """A classification scenario whose network is a setting."""

    network: NetworkChoice = option(
        "mlp", "linear, mlp, conv, resnet18 or module:factory; from Python, any module."
    )
    hidden: int = option(400, "Units in each of the MLP's two hidden layers.", ge=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.network, str) and self.has_own_network and ":" not in self.network:
            raise unknown("network", self.network, [*get_args(BuiltIn), "module:factory"])

    @property
    def has_own_network(self) -> bool:
        return self.network not in get_args(BuiltIn)

    def build_network(self, tasks: Sequence[Task]) -> nn.Module:
        return self.network_for(first_inputs(tasks), outputs_for(tasks))

    def network_for(self, sample: Tensor, outputs: int) -> nn.Module:
        """Return a fresh network for batches such as `sample`."""
        shape = sample.shape[1:]
        if self.has_own_network:
            with torch.device("cpu"):
                return _tried(_own(self.network, shape, outputs), sample, outputs)
        if self.network in ("linear", "mlp"):
            return MLP(shape.numel(), [self.hidden] * 2 * (self.network == "mlp"), outputs)
        if len(shape) != 3 or min(shape[1:]) < 2:
            raise ClbenchError(
                f"network={self.network} needs images, not inputs of {tuple(shape)}."
            )
        if self.network == "conv":
            return ConvNet(shape, _CHANNELS[: min(shape[1:]).bit_length() - 1], outputs)
        return _resnet18(shape, outputs)


def first_inputs(tasks: Sequence[Task]) -> Tensor:
    first = tasks[0]
    assert isinstance(first, Classification)
    with torch.device("cpu"):  # Real values, even while a network is only being measured.
        return next(first.batches(first.train, 2)).x


def _resnet18(shape: torch.Size, outputs: int) -> nn.Module:
    from torchvision.models import resnet18  # Slow to import, and most runs don't need it.

    network = resnet18(num_classes=outputs)
    if max(shape[1:]) <= 64:  # The usual stem would leave a small image only a few pixels.
        network.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
        network.maxpool = nn.Identity()
    else:
        network.conv1 = nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False)
    vars(network)["static"] = True
    return network


def _own(choice: NetworkChoice, shape: torch.Size, outputs: int) -> nn.Module:
    """Copy a module, or call a factory with those of the offered arguments that it names."""
    if (
        isinstance(choice, str)
        and choice.partition(":")[0].split(".")[0] in sys.stdlib_module_names
    ):
        # These are always imported, so a stored run could name them.
        raise ClbenchError(f"network={choice} is part of Python. Give your module another name.")
    made = import_named(choice) if isinstance(choice, str) else choice
    if callable(made) and not isinstance(made, nn.Module):
        offered = {"outputs": outputs, "num_classes": outputs, "shape": tuple(shape)}
        signature = inspect.signature(made)
        arguments = {name: offered[name] for name in signature.parameters if name in offered}
        try:
            signature.bind(**arguments)
        except TypeError as problem:
            raise ClbenchError(
                f"network={choice}: {problem}. A factory may take {', '.join(offered)}."
            ) from None
        made = made(**arguments)
    if not isinstance(made, nn.Module):
        raise ClbenchError(f"network={choice} gives a {type(made).__name__}, not an nn.Module.")
    return copy.deepcopy(made)


def _tried(network: nn.Module, sample: Tensor, outputs: int) -> nn.Module:
    """One pass shows faults at once, and gives lazy layers their weights.

    Parts that the user put in evaluation mode stay so, unless the whole module was.
    """
    network.to(sample.device)
    try:
        with torch.no_grad(), inference(network):
            found = Model(network, [None])(sample, 0).shape[-1]
    except (RuntimeError, TypeError, ValueError, IndexError) as problem:
        cause = str(problem).partition("\n")[0]
        raise ClbenchError(
            f"The network fails on a batch of {sample.dtype} {tuple(sample.shape)}: {cause}"
        ) from problem
    if found < outputs:
        raise ClbenchError(f"The network has {found} outputs, and this setting needs {outputs}.")
    return network if network.training else network.train()
