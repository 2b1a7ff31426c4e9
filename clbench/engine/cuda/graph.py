"""Replay a step as a CUDA graph. These networks are bound by kernel launches, not arithmetic."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch

from clbench.core.phase import Step

# Libraries choose and compile their kernels in the first steps. These are real steps, and count.
_EAGER_STEPS = 3


def replayed(
    take: Callable[[int], list[Step]], indices: range, generators: Sequence[torch.Generator]
) -> Iterator[list[Step]]:
    """Do what `map(take, indices)` does. The steps' tensors are overwritten by the next replay."""
    with torch.cuda.device(generators[0].device):
        side, main = torch.cuda.Stream(), torch.cuda.current_stream()
        for index in indices[:_EAGER_STEPS]:
            side.wait_stream(main)
            with torch.cuda.stream(side):
                steps = take(index)
            main.wait_stream(side)
            yield steps
        if not (rest := indices[_EAGER_STEPS:]):
            return
        graph = torch.cuda.CUDAGraph()
        try:
            if torch.__version__ < "2.14":  # Later versions register generators as they are used.
                for generator in generators:
                    graph.register_generator_state(generator)
            # A failed capture would otherwise leave the side stream as the current one.
            with torch.cuda.stream(main), torch.cuda.graph(graph, stream=side):
                captured = take(rest[0])  # Recorded, but not yet run.
        except RuntimeError as error:
            warnings.warn(
                f"Training without a CUDA graph, as capture failed: {error}", stacklevel=1
            )
            yield from map(take, rest)
            return
        for index in rest:
            graph.replay()
            steps = [copy.copy(step) for step in captured]
            for step in steps:
                step.index = index
            yield steps
