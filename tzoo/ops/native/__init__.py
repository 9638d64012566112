"""CPU kernels for work on a few rows, where a call of torch costs more than its arithmetic.

Numba compiles them. Importing it takes a moment, so ask `available` last.
"""

from functools import cache

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tzoo.ops.native.threads import openmp


def available() -> bool:
    """Whether they can run now. Whatever traces or transforms torch's calls would miss them."""
    watched = torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_torch_dispatch_mode()
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return not (watched or transformed) and _can_compile()


@cache
def _can_compile() -> bool:
    if not openmp():
        return False
    try:
        from numba import config
    except ImportError:  # it refuses a NumPy that is newer than itself
        return False
    return not vars(config)["DISABLE_JIT"]
