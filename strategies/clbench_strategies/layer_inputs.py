"""What a network's layers read."""

from contextlib import ExitStack

from torch import Tensor, nn


def layer_inputs(
    model: nn.Module, x: Tensor, task: int, kinds: tuple[type[nn.Module], ...] = (nn.Linear,)
) -> list[tuple[str, Tensor]]:
    """Return the name and the input of each layer of some kinds, in the order of their use."""
    read: list[tuple[str, Tensor]] = []
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, kinds)}

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        read.append((names[layer], inputs[0]))

    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        model(x, task)
    return read
