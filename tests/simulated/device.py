"""Makes this process's torch believe in the device. It cannot be undone."""

import ctypes
import sys
from functools import cache
from types import SimpleNamespace

import torch
import torch._dynamo
import torch.nn.attention.flex_attention
from torch.nn import functional as F

from tests.simulated import CARDS, CUDA, flex, graphs
from tests.simulated.kernels import keyless_rows
from tests.simulated.tensors import DeviceMode, DeviceTensor
from tests.simulated.watching import note_attention, note_sync, unreached, unwatched, watch

_CACHED = type(cache(print))
_sdpa, _inference_mode = F.scaled_dot_product_attention, torch.inference_mode
_properties = SimpleNamespace(multi_processor_count=108, warp_size=32)
_backend_orders = {}  # by card, as torch sets them


def install():
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor` copies through the mode
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.backends.cudnn.enabled = False  # for convolutions; attention has its own switch
    _replace_runtime()
    graphs.install()
    torch.inference_mode = lambda mode=True: torch.no_grad() if mode else _inference_mode(False)
    torch.compile = lambda function=None, **_: function or (lambda function: function)
    torch.nn.attention.flex_attention.flex_attention = flex.flex_attention
    F.scaled_dot_product_attention = _attention
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor.clone()
    for name in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
        setattr(torch.optim.Optimizer, name, lambda optimizer: None)
    # Optimizers and clipping use their fused operators only on the classes that they know.
    torch.utils._foreach_utils._foreach_supported_types.append(DeviceTensor)
    sys.modules["torch.optim.optimizer"]._foreach_supported_types.append(DeviceTensor)
    DeviceMode().__enter__()

    # torch puts cuDNN first on an H100, but looks at the card only in its first call.
    usual = torch._C._get_sdp_priority_order()
    pose("H100")
    _attention(*torch.zeros(3, 1, 1, 8, 8, device=CUDA))
    _backend_orders.update(dict.fromkeys(CARDS, usual), H100=torch._C._get_sdp_priority_order())


def pose(name):
    card = CARDS[name]
    driver = ctypes.CDLL("libcuda.so.1")
    driver.pose(card.name.encode(), *card.capability, ctypes.c_size_t(card.memory))
    _properties.name, _properties.total_memory = card.name, card.memory
    _properties.major, _properties.minor = card.capability
    if name in _backend_orders:
        torch._C._set_sdp_priority_order(_backend_orders[name])
    _forget_the_last_card()


def _forget_the_last_card():
    for name, module in [*sys.modules.items()]:
        if name.startswith(("tzoo.ops", "torch.nn.attention")):
            for value in vars(module).values():
                if isinstance(value, _CACHED):
                    value.cache_clear()


def _replace_runtime():
    cuda, generator = torch.cuda, torch.default_generator

    def nothing(*args, **kwargs):
        return None

    def zero(*args, **kwargs):
        return 0

    def memory(device=None):
        return (cuda.get_device_properties(0).total_memory,) * 2

    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls)

    replaced = {
        **dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "init"], nothing),
        **dict.fromkeys(["reset_peak_memory_stats", "set_per_process_memory_fraction"], nothing),
        **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], zero),
        **dict.fromkeys(["memory_allocated", "max_memory_allocated"], zero),
        **dict.fromkeys(["memory_reserved", "max_memory_reserved"], zero),
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: note_sync("synchronize"),
        "Event": _Event,
        "mem_get_info": memory,
        "_get_device_properties": lambda index: _properties,
        # The device draws from the CPU's generator.
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state_all": lambda states: generator.set_state(states[0]),
    }
    vars(cuda).update(replaced)
    torch.Generator = Generator
    torch._C._cuda_clearCublasWorkspaces = nothing


class _Event:
    def record(self, stream=None):
        unreached.add(self)

    def synchronize(self):
        if self in unreached:
            note_sync("event")


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """torch's own, which reaches a stand-in unless it falls back to the formula."""
    with watch() as seen:
        out = _sdpa(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if query.is_cuda and not seen.attention:
        with unwatched():
            keyless = 0 if attn_mask is None else keyless_rows(attn_mask)
        facts = {"causal": is_causal, "dropout": dropout_p, "keyless_rows": keyless}
        note_attention("sdpa", "math", query, key, masked=attn_mask is not None, **facts)
    return out
