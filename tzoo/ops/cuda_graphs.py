"""Records a function's kernels once, and then launches them all with one call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock

import torch
from torch import Tensor

_capturing = Lock()  # a process may capture only one graph at a time


def warm_up(function: Callable[[], Tensor], device: torch.device) -> Tensor:
    """Calls `function` as `capture` will, so that what it sets up lazily is not recorded."""
    with _on_side_stream(device):
        return function()


def capture(function: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """A replay of `function`, whose kernels are recorded here but not run.

    Each replay reads the tensors that were read here, and overwrites the same output.
    """
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as a loader's, may go on using the device.
    with (
        _on_side_stream(device) as stream,
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        output = function()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """Also puts the caller's stream back after a failed capture, which torch does not."""
    # A graph must not read autocast's copies of the weights, which are freed when autocast ends.
    uncached = torch.autocast(
        "cuda",
        torch.get_autocast_dtype("cuda"),
        torch.is_autocast_enabled("cuda"),
        cache_enabled=False,
    )
    with _capturing, uncached:
        own, side = torch.cuda.current_stream(device), _side_stream(device)
        side.wait_stream(own)
        try:
            with torch.cuda.stream(side):
                yield side
        finally:
            own.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
