"""The Triton kernels of flash-linear-attention, which `pip install 'tzoo[fla]'` brings."""

from importlib.metadata import version
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from tzoo.ops.recurrence.definition import Recurrence

_INSTALLED = all(map(find_spec, ("fla", "triton")))
# Earlier releases of Triton miscompile the backward pass for Hopper, and the library refuses them.
_RUNS_ON_HOPPER = _INSTALLED and TorchVersion(version("triton")) >= "3.7.1"
_WIDEST_KEYS = 256
# Its own way to part documents needs their lengths on the host. A decay to 1e-13 does not.
_FORGET = -30.0


def takes(inputs: Recurrence) -> bool:
    """The kernels are written for 16 bits on Ampere or later. They would round float32 to TF32."""
    narrow = inputs.v.dtype in (torch.bfloat16, torch.float16)
    if not (_INSTALLED and inputs.v.is_cuda and narrow and inputs.k.shape[-1] <= _WIDEST_KEYS):
        return False
    major = torch.cuda.get_device_properties(inputs.v.device).major
    return major >= 8 and (major != 9 or _RUNS_ON_HOPPER)


def scan(inputs: Recurrence, state: Tensor) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    v, log_decay = inputs.v, inputs.log_decay
    q, k = (it.repeat_interleave(v.shape[2] // it.shape[2], 2) for it in (inputs.q, inputs.k))
    if inputs.starts is not None:
        log_decay = log_decay.masked_fill(inputs.starts[..., None], _FORGET)
    common = {"g": log_decay, "scale": 1.0, "initial_state": state, "output_final_state": True}
    if inputs.delta:
        return chunk_gated_delta_rule(q, k, v, beta=inputs.strength, **common)
    return chunk_simple_gla(q, k, (v * inputs.strength[..., None]).to(v.dtype), **common)
