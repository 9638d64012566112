"""A CPU's counterpart of a CUDA graph: torch's calls are recorded once, then replayed in a row.

In decoding, the Python around those calls takes as long as a small model's arithmetic. Recording
costs a few steps, where `torch.compile` takes tens of seconds. The commonest calls can also be
lowered to the kernels of `tzoo.ops.native`. The others stay torch's, so any block can be replayed.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from itertools import count
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

_CONVERSIONS = {Tensor.to, Tensor.float, Tensor.type_as, Tensor.contiguous}
_HOST_READS = {
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.nonzero, torch.nonzero),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, torch.equal),
}
_RESHAPES = {
    *(Tensor.transpose_, Tensor.t_, Tensor.swapaxes_, Tensor.swapdims_, Tensor.as_strided_),
    *(Tensor.squeeze_, Tensor.unsqueeze_, Tensor.resize_, Tensor.resize_as_),
}
_recorder: ContextVar["_Recorder | None"] = ContextVar("recorder", default=None)


class Lowered(NamedTuple):
    """What stands for one call of torch."""

    result: Tensor
    calls: list[Any]
    """Each time they run, they write the `result` anew."""
    kept: list[Any]
    """The memory that they know only by its address."""


class Lowers(Protocol):
    def of(self, function: Any, args: Any, kwargs: Any, *recorder: Any) -> Lowered | None: ...

    def joined(self, calls: list[Any]) -> Callable[[], None]: ...


def is_recording() -> bool:
    return _recorder.get() is not None


def is_lowering() -> bool:
    """Whether plain products and attention of one token are now the fastest, in any float type."""
    return not torch.compiler.is_compiling() and bool((it := _recorder.get()) and it.lowering)


def record(
    function: Callable[[], Tensor], lowering: Lowers | None = None
) -> tuple[Tensor, Callable[[], Tensor] | None]:
    """Runs `function`. Gives its result, and a replay unless it read a value that Python could use.

    A replay reads and writes the tensors that existed before this call, as they are by then.
    """
    token = _recorder.set(recorder := _Recorder(lowering))
    # A compiled module would compile the recorder too. Importing the compiler takes seconds.
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else None
    try:
        with eager or nullcontext(), recorder:
            result = function().clone()  # a lowered call's own result is overwritten by the next
    finally:
        _recorder.reset(token)
    return result, recorder.program(result) if recorder.can_replay else None


class _Recorder(TorchFunctionMode):
    """Writes one line of Python for each call. Every object in a line is a generated name."""

    def __init__(self, lowering: Lowers | None) -> None:
        self.lowering, self.can_replay = lowering, True
        self.calls: list[Any] = []
        """The lowered calls since the last line, which will be one line together."""
        self.constants: dict[str, Any] = {}
        self.lines: list[str] = []
        self.variables = WeakTensorKeyDictionary()
        """For each tensor that was computed: its memory's variable, and a view's geometry."""
        self.last_use: dict[str, int] = {}
        self.numbers = count()
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}
        """By id, each computed tensor that kernels read, and its copy at a fixed address."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (result := self._lowered(function, args, kwargs or {})) is not None:
            return result
        result = function(*args, **kwargs or {})
        # A tensor that outlives the step would be reshaped again by each replay.
        if function in _HOST_READS or (function in _RESHAPES and args[0] not in self.variables):
            self.can_replay = False
        elif result is None or _holds_tensor(result):
            outputs = (result,) if result is None or isinstance(result, Tensor) else result
            if not self._are_views(function, args, outputs):
                self._add_call(function, args, kwargs or {}, outputs, outputs is result)
        return result

    def program(self, result: Tensor) -> Callable[[], Tensor]:
        last = f"return {self._written(result)}"
        freed = defaultdict(list)
        for variable, line in self.last_use.items():
            freed[line].append(f"; del {variable}")
        body = [text + "".join(freed[line]) for line, text in enumerate(self.lines)]
        # As a local, the function forms no cycle with the constants, so they are freed with it.
        made: dict[str, Any] = {}
        exec("\n ".join(["def replay():", *body, last]), self.constants, made)
        return made["replay"]

    def _lowered(self, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        if not self.lowering:
            return None
        copied = len(self.copies)
        lowered = self.lowering.of(function, args, kwargs, self.variables.__contains__, self._copy)
        if lowered is None:
            while len(self.copies) > copied:
                self.copies.popitem()
            return None
        for source, copy in list(self.copies.values())[copied:]:
            self._add_lowered_calls()
            self.lines.append(f"{self._written(copy)}.copy_({self._written(source)})")
        self.constants[f"kept{next(self.numbers)}"] = lowered
        self.calls += lowered.calls
        for call in lowered.calls:
            call()
        memory = lowered.result.untyped_storage()
        if any(source.untyped_storage() is memory for source, _ in self.copies.values()):
            self.copies.clear()  # it has written to one of their sources
        return lowered.result

    def _add_lowered_calls(self) -> None:
        if self.calls and self.lowering:
            self.lines.append(f"{self._written(self.lowering.joined(self.calls))}()")
            self.calls = []

    def _copy(self, source: Tensor) -> Tensor:
        if id(source) not in self.copies:
            self.copies[id(source)] = source, source.clone(memory_format=torch.contiguous_format)
        return self.copies[id(source)][1]

    def _are_views(self, function: Any, args: Any, outputs: Any) -> bool:
        """A view needs no line. One of a constant is a constant; others are made where used."""
        base = args[0] if args else None
        if outputs[0] is base:  # any other function has changed it in place
            return function in _CONVERSIONS
        # A view at an index that is a tensor would lie elsewhere in the next replay.
        if not isinstance(base, Tensor) or base.is_mkldnn or _holds_tensor(args[1:]):
            return False
        memory = base.untyped_storage()
        if not all(isinstance(it, Tensor) and it.untyped_storage() is memory for it in outputs):
            return False
        if base in self.variables:
            if any(it.dtype != base.dtype for it in outputs):
                return False
            for it in outputs:
                geometry = tuple(it.shape), it.stride(), it.storage_offset()
                self.variables[it] = self.variables[base][0], f".as_strided{geometry}"
        return True

    def _add_call(self, function: Any, args: Any, kwargs: Any, outputs: Any, many: bool) -> None:
        self._add_lowered_calls()
        self.copies.clear()  # this call may have changed their sources
        given = [*map(self._written, args), *(f"{k}={self._written(v)}" for k, v in kwargs.items())]
        targets = "".join(f"{self._target(it, args)}{',' * many}" for it in outputs)
        self.lines.append(f"{targets} = {self._written(function)}({', '.join(given)})")

    def _target(self, output: Any, args: Any) -> str:
        if not isinstance(output, Tensor) or (
            args and output is args[0] and output not in self.variables
        ):
            return "_"
        variable = f"t{next(self.numbers)}"
        self.variables[output], self.last_use[variable] = (variable, ""), len(self.lines)
        return variable

    def _written(self, value: Any) -> str:
        if isinstance(value, Tensor) and (known := self.variables.get(value)):
            self.last_use[known[0]] = len(self.lines)
            return "".join(known)
        if type(value) in (tuple, list):
            items = "".join(f"{self._written(it)}," for it in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        self.constants[name := f"c{id(value)}"] = value
        return name


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor)
