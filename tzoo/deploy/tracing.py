"""From a graph to ONNX, for inputs of any size."""

import inspect
import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from typing import Any

import torch
from onnxscript import ir, opset20
from onnxscript.function_libs.torch_lib.ops.core import aten_index

from tzoo.core.errors import TzooError
from tzoo.deploy.graphs import Graph
from tzoo.models.base import Family

op: Any = opset20  # its annotations describe scripted functions, and these are traced

# The sizes to trace with. They must all differ, or the tracer would merge two axes.
TRACED = {"batch": 3, "sequence": 11, "target": 5, "past": 13, "total": 24}
_BLOCKS = (
    *("attention", "projection", "modifier", "block"),
    *("position", "feedforward", "norm", "stem", "head"),
)


def trace(graph: Graph) -> torch.onnx.ONNXProgram:
    varying = {
        name: {i: torch.export.Dim.DYNAMIC for i, axis in enumerate(axes) if isinstance(axis, str)}
        for name, axes in graph.inputs.items()
    }
    module, sample = graph.module().eval(), graph.sample(TRACED)
    try:
        with _quiet(), torch.no_grad():
            traced = torch.export.export(module, (sample,), dynamic_shapes=(varying,), strict=False)
            _require_any_size(traced)
            program = torch.onnx.export(
                traced,
                input_names=list(graph.inputs),
                output_names=list(graph.outputs),
                opset_version=op.version,
                custom_translation_table=_TRANSLATIONS,
                verbose=False,
            )
    except Exception as error:  # a block may fail in any way, and so may three libraries
        raise refusal(graph.model.options, _cause(error), error) from error
    assert program
    _tidy(program.model.graph, graph)
    return program


def refusal(options: Family, cause: str, error: Exception | None = None) -> TzooError:
    """Blames the block whose code failed; else the user's own blocks; else lists them all."""
    blocks = [part for part in options.parts() if part.kind in _BLOCKS]
    by_file = {inspect.getfile(type(part)): part for part in blocks}
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    failed = [by_file[f.f_code.co_filename] for f, _ in frames if f.f_code.co_filename in by_file]
    blamed = failed[-1:] or [part for part in blocks if not part.entry().built_in]
    names = dict.fromkeys(f"{part.kind} '{part.entry().name}'" for part in blamed or blocks)
    if not blamed:
        return TzooError(
            f"this model ({', '.join(names)}) cannot be exported to ONNX: {cause}. "
            "Nothing was written. Upgrade onnxscript and onnxruntime, or use tzoo.save."
        )
    return TzooError(
        f"{' or '.join(names)} cannot be exported to ONNX: {cause}. Nothing was written. "
        "A block must not branch on the values or sizes of its input, nor call len() on it."
    )


def _require_any_size(traced: torch.export.ExportedProgram) -> None:
    """Raises if the trace constrains an input size, since ONNX would silently drop the bound."""
    for size, bounds in traced.range_constraints.items():
        given = size.is_Symbol and size.name.startswith("s")
        if given and (bounds.lower > 2 or bounds.upper < 2**31):
            raise ValueError(
                f"its trace holds only for sizes from {bounds.lower} to {bounds.upper}"
            )


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    first = next((line for line in str(error).splitlines() if line.strip()), "")
    return first.split(". ")[0].rstrip(".")[:200] or type(error).__name__


def _tidy(exported: ir.Graph, graph: Graph) -> None:
    """Names the axes, and drops the stack traces, which hold paths of this machine."""
    for value in (*exported.inputs, *exported.outputs):
        axes = (graph.inputs | graph.outputs)[str(value.name)]
        value.shape = ir.Shape([*axes, *list(value.shape or ())[len(axes) :]])
    exported.metadata_props.clear()
    for node in exported.all_nodes():
        node.metadata_props.clear()
        for edge in filter(None, (*node.inputs, *node.outputs)):
            edge.metadata_props.clear()


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's warnings concern its own insides, and it prints a graph that fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        unread = StringIO()
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(unread),
            redirect_stderr(unread),
        ):
            yield
    finally:
        logging.disable(level)


def _int8_product(self: Any, mat2: Any) -> Any:
    """Unsigned on both sides: mixed signs saturate in onnxruntime on processors without VNNI."""
    middle = op.Constant(value=ir.tensor(128, ir.DataType.UINT8))
    raised = (op.BitwiseXor(op.Cast(x, to=ir.DataType.UINT8), middle) for x in (self, mat2))
    return op.MatMulInteger(*raised, middle, middle)


def _index(self: Any, indices: Any) -> Any:
    """ONNX gathers by int64 only, where torch takes int32 too."""

    def widened(index: Any) -> Any:
        if index is None or index.dtype != ir.DataType.INT32:
            return index
        wide = op.Cast(index, to=ir.DataType.INT64)
        wide.shape, wide.dtype = index.shape, ir.DataType.INT64
        return wide

    return aten_index(self, [widened(index) for index in indices])


def _stable_sort(self: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """TopK puts equal values in the order of their indices."""
    count = op.Gather(op.Shape(self), op.Constant(value_ints=[dim]))
    return op.TopK(self, count, axis=dim, largest=descending, sorted=True)


_TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten._int_mm.default: _int8_product,
    torch.ops.aten.index.Tensor: _index,
    torch.ops.aten.sort.stable: _stable_sort,
}
