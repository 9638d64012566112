"""CUDA graphs that keep the real ones' rules: a capture runs nothing, and a replay no Python."""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.simulated.tensors import DeviceTensor, dispatch
from tests.simulated.watching import note_sync, unwatched, watch, watchers


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        note_sync("synchronize")


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        for declared, given in zip(operator._schema.arguments, args, strict=False):
            if declared.alias_info and declared.alias_info.is_write:
                self.overwritten += [(it, it.clone()) for it in _on_device(given)]
        result = operator(*args, **kwargs or {})
        if _on_device(result) and not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        with unwatched(), _disable_current_modes():
            for operator, args, kwargs, recorded in self.calls:
                fresh = dispatch(operator, args, kwargs)
                for old, new in zip(_on_device(recorded), _on_device(fresh), strict=True):
                    if old.held.data_ptr() != new.held.data_ptr():
                        old.held.copy_(new.held)
        for seen in watchers:
            seen.operators["graph_replay"] += 1


@contextmanager
def _capture(graph, stream, capture_error_mode):
    note_sync("synchronize")
    try:
        with watch() as seen, graph:
            yield
    finally:
        for tensor, before in reversed(graph.overwritten):
            tensor.copy_(before)
    if seen.syncs or seen.uploaded:
        raise RuntimeError(f"not permitted when stream is capturing: {seen.syncs or seen.uploaded}")


def _on_device(values):
    return [it for it in tree_leaves(values) if isinstance(it, DeviceTensor)]


def install():
    own = Stream()
    vars(torch.cuda).update(
        CUDAGraph=Graph,
        graph=_capture,
        Stream=Stream,
        stream=nullcontext,
        current_stream=lambda device=None: own,
    )
