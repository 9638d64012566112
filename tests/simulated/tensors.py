"""Tensors that claim to be on CUDA, and the rules that a real device would hold them to."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)

from tests.simulated import CUDA
from tests.simulated.kernels import STAND_INS
from tests.simulated.watching import note_sync, source_line, watchers

# These return a Python value, or a tensor whose shape depends on values.
_WAITS = {
    *("_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"),
    *("bincount", "_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot"}
_CPU_ONLY = {"mkldnn", "onednn", "mkl", "quantized"}
_PYTHON_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


class DeviceTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        tensor = Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=CUDA
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})

    def __repr__(self):
        with _disable_current_modes():
            return f"cuda {self.held}"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __deepcopy__(self, memo):
        copy = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update({name: it for name, it in vars(self).items() if name != "held"})
        return copy

    def tolist(self):
        note_sync("tolist")
        with _disable_current_modes():
            return self.held.tolist()

    def numpy(self, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError("can't convert cuda:0 device type tensor to numpy")


class DeviceMode(TorchDispatchMode):
    """Sees the operators that make a tensor on the device, which no tensor's class can."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})


def dispatch(operator, args, kwargs):
    tensors = [*_tensors(args), *_tensors(kwargs.values())]
    wrappers = {id(it.held): it for it in tensors if isinstance(it, DeviceTensor)}
    asked = kwargs.get("device")
    to_device = asked.type == "cuda" if asked else bool(wrappers)
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    if not (wrappers or to_device):
        return operator(*args, **kwargs)
    name = operator._opname
    if operator.namespace in _CPU_ONLY:
        raise RuntimeError(f"{operator} has no CUDA kernel ({source_line()})")
    if operator._schema.name in torch._library.custom_ops.OPDEFS:  # its body is Python
        with DeviceMode():
            return operator.redispatch(_PYTHON_KERNELS, *args, **kwargs)
    if name in ("_to_copy", "copy_"):
        to_device = _note_copy(name, args, kwargs, to_device)
    elif not asked:
        _check(name, operator, args, kwargs, tensors)
    if not operator.is_view:
        for seen in watchers:
            seen.operators[name] += 1
            seen.dtypes.update(it.dtype for it in wrappers.values())

    held_args, held_kwargs = _held(args), {key: _held(it) for key, it in kwargs.items()}
    if asked and to_device:
        held_kwargs["device"] = torch.device("cpu")
    stand_in = STAND_INS.get(operator) or STAND_INS.get(operator.overloadpacket)
    result = (stand_in or operator)(*held_args, **held_kwargs)
    if torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, args, kwargs, args[0])
    if not to_device:
        return result
    return _wrapped(result, wrappers if operator._schema.is_mutable else {})


def _note_copy(name, args, kwargs, to_device):
    """A copy between host and device waits unless told not to. Returns where the result is."""
    source, non_blocking = args[0], kwargs.get("non_blocking")
    if name == "copy_":
        source, non_blocking = args[1], non_blocking or any(args[2:])
        to_device = isinstance(args[0], DeviceTensor)
    if isinstance(source, DeviceTensor) != to_device and source.numel():
        if not non_blocking:
            note_sync("upload" if to_device else "download")
        for seen in watchers if to_device else ():
            seen.uploaded[source.dtype] += source.nbytes
    return to_device


def _check(name, operator, args, kwargs, tensors):
    if name in _INDEXING:
        indices, tensors = [*_tensors(args[1])], [*_tensors([args[0], *args[2:3]])]
        # Putting one value from the host under one mask becomes `masked_fill`.
        fills = name != "index" and len(indices) == 1 and args[2].is_cpu and args[2].numel() == 1
        if any(index.dtype == torch.bool and index.is_cuda for index in indices) and not fills:
            note_sync("boolean index")
        if any(index.is_cpu for index in indices):
            note_sync("upload of an index")
        elif name != "index" and args[2].is_cpu and indices[0].dtype != torch.bool:
            note_sync("upload of a value")
    for place, tensor in enumerate(tensors):
        written = place == 0 and (operator._schema.is_mutable or name in _INDEXING)
        if not isinstance(tensor, DeviceTensor) and (tensor.ndim or written):
            raise RuntimeError(f"{operator}: expected all tensors on one device ({source_line()})")
    unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
    if name in _WAITS or unsized:
        note_sync(name.replace("_local_scalar_dense", "item"))
    if name in _PRODUCTS and not (tensors[-1].is_floating_point() or tensors[-1].is_complex()):
        raise RuntimeError(f"{operator}: CUDA multiplies no integer matrices ({source_line()})")


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _held(value):
    if isinstance(value, list | tuple):
        return [_held(it) for it in value]
    return value.held if isinstance(value, DeviceTensor) else value


def _wrapped(value, changed_in_place):
    if isinstance(value, list | tuple):
        return type(value)([_wrapped(it, changed_in_place) for it in value])
    if not isinstance(value, Tensor):
        return value
    return changed_in_place[id(value)] if id(value) in changed_in_place else DeviceTensor(value)
