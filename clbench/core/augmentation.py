"""Random changes to a batch of inputs, as `Phase.augment` takes them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from clbench.core.streams import Streams
from clbench.errors import ClbenchError

_SIDES_PER_PADDING = 8


class CropFlip:
    """Pad each image by an eighth of its side, cut out a random window, and mirror half of them.

    `blank` is a batch of one black image, as the network would get it. It fills the padding.
    """

    static = True

    def __init__(self, blank: Tensor, *, crop: bool, flip: bool) -> None:
        if blank.ndim not in (3, 4):
            raise ClbenchError(f"augment needs images, not inputs of {tuple(blank.shape[1:])}.")
        height, width = blank.shape[-2:]
        self.padding = max(min(height, width) // _SIDES_PER_PADDING, 1) if crop else 0
        spare, device = 2 * self.padding, blank.device
        self.canvas = blank[..., :1, :1].expand(*blank.shape[:-2], height + spare, width + spare)
        pixels = torch.arange((height + spare) * (width + spare), device=device)
        pixels = pixels.view(height + spare, width + spare)
        window = pixels[:height, :width]
        self.windows = torch.stack([window, window.flip(1)][: 1 + flip]).flatten(1)
        self.corners = pixels[: spare + 1, : spare + 1].reshape(-1, 1)

    def __call__(self, x: Tensor, generator: torch.Generator) -> Tensor:
        def one_of(choices: Tensor) -> Tensor:
            drawn = torch.randint(len(choices), (len(x),), generator=generator, device=x.device)
            return choices.index_select(0, drawn)

        (height, width), edge = x.shape[-2:], self.padding
        padded = self.canvas.expand(len(x), *self.canvas.shape[1:]).contiguous()
        padded[..., edge : edge + height, edge : edge + width] = x
        padded = padded.view(len(x), -1, padded.shape[-2:].numel())
        taken = one_of(self.windows) + one_of(self.corners)
        return padded.gather(2, taken[:, None].expand(-1, padded.shape[1], -1)).view(x.shape)


@dataclass(frozen=True)
class EachExample:
    """Apply a transform of one input, such as torchvision's, with the global generators seeded."""

    transform: Callable[[Tensor], Tensor]

    static = False

    def __call__(self, x: Tensor, generator: torch.Generator) -> Tensor:
        seed = torch.randint(2**62, (), generator=generator, device=generator.device)
        with Streams(int(seed), x.device).globally("augment"):
            try:
                return torch.stack([self.transform(example) for example in x.clone()])
            except (RuntimeError, TypeError, ValueError, AttributeError) as problem:
                cause = str(problem).partition("\n")[0]
                raise ClbenchError(
                    f"augment must turn a tensor of {x.dtype} {tuple(x.shape[1:])} into another: "
                    f"{cause}"
                ) from problem
