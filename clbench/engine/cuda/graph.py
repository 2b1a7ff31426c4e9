"""Replay steps as a CUDA graph. Small networks are bound by kernel launches, not arithmetic."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch


def captured[T](
    function: Callable[[], T], generators: Sequence[torch.Generator]
) -> Callable[[], T]:
    """Call `function` twice, and return its replay. Each replay overwrites what it returned."""
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    side.wait_stream(main)
    # Libraries choose and compile their kernels at first use, which a capture forbids.
    with torch.random.fork_rng([main.device]), torch.cuda.stream(side):
        function()
        with _forbidding_waits():  # A capture that fails part way can break the generators.
            function()
    main.wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    if torch.__version__ < "2.14":  # Later versions register generators as they are used.
        for generator in generators:
            graph.register_generator_state(generator)
    # A failed capture would otherwise leave the side stream as the current one.
    with (
        torch.cuda.stream(main),
        torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"),
    ):
        result = function()

    def replay() -> T:
        graph.replay()
        return result

    return replay


@contextmanager
def _forbidding_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
