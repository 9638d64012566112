"""Compiles a model's layers with Inductor and Triton for a posed card. Nothing is launched.

Run it in a process of its own: with a card's name and its bytes of shared memory as arguments. It
reads a JSON list of cases, and prints for each the kernels with the shared memory that they need.
"""

import json
import sys
from contextlib import suppress
from types import SimpleNamespace

import torch
import triton
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes import joint_graph
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget

import tzoo
from tests.simulated import CARDS, CUDA, device
from tzoo.blocks.cache import Cache
from tzoo.blocks.static_cache import StaticCache
from tzoo.decoding import static
from tzoo.ops.attention import flex
from tzoo.ops.attention.dispatch import kernels_used
from tzoo.ops.host import upload
from tzoo.ops.tokens import Tokens


class NotLaunched(Exception):
    pass


class HollowDevice(TorchDispatchMode):
    """Tensors on CUDA have shapes and no values, while the host computes as ever."""

    fake = fake_tensor.FakeTensorMode()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        devices = [
            it if isinstance(it, torch.device) else getattr(it, "device", None) for it in leaves
        ]
        if not any(it is not None and it.type == "cuda" for it in devices):
            return func(*args, **kwargs or {})
        args = tree_map_only(torch.Tensor, self.hollow, args)
        with self.fake:
            return func(*args, **kwargs or {})

    def hollow(self, tensor):
        return tensor if tensor.is_cuda else self.fake.from_tensor(tensor)


def install(card, limit):
    """Returns the list that takes each Triton kernel's name and shared memory."""
    kernels, (major, minor) = [], CARDS[card].capability
    torch._C._ensureCUDADeviceGuardSet()
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.Tensor.pin_memory = lambda tensor: tensor
    TorchInGraphFunctionVariable._get_handlers()  # Dynamo's table needs the true functions
    device._replace_runtime()
    device.pose(card)
    torch._dynamo.utils.common_constant_types.add(SimpleNamespace)  # as a real card's properties
    vars(device._properties).update(
        regs_per_multiprocessor=2**16,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        L2_cache_size=2**22,
        shared_memory_per_block_optin=limit,
        gcnArchName=card,
    )
    CudaInterface.exchange_device = CudaInterface.maybe_exchange_device = staticmethod(lambda _: 0)
    CudaInterface.current_device = staticmethod(lambda: 0)
    fake_tensor.init_gpu_context = triton_helpers.set_driver_to_gpu = lambda *_: None
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, 32),
            get_current_device=lambda: 0,
            utils=SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": limit}),
        )
    )

    def precompile(tuner, *_, **__):
        """As when Inductor loads a kernel: one that is too large is tried without pipelining."""
        config = tuner.configs[0]
        if (shared := tuner._precompile_config(config).kernel.metadata.shared) > limit:
            config.num_stages = 1
            shared = tuner._precompile_config(config).kernel.metadata.shared
        kernels.append((tuner.inductor_meta["kernel_name"], shared))

    CachingAutotuner.precompile = precompile
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch.compiler.config.force_disable_caches = True
    inductor = torch._inductor.config
    inductor.compile_threads, inductor.use_static_cuda_launcher = 1, False
    # These run operators on the device, or time them.
    inductor.joint_graph_constant_folding = inductor.pattern_matcher = False
    joint_graph.lazy_init = lambda *_: None
    flex._fault = lambda *_: None
    return kernels


class Backend:
    """Counts the graphs that it is given. For each it derives the backward pass, and any code."""

    graphs, generates_code = 0, True

    def __call__(self, graph, examples):
        def refuse(*_):
            raise NotLaunched

        self.graphs += 1
        derive = aot_autograd(fw_compiler=lambda graph, examples: graph)
        (compile_fx if self.generates_code else derive)(graph, examples)
        return refuse


backend = Backend()


def lower(function, *arguments, generates_code=True):
    """Compiles the function as one graph, forward and backward."""
    backend.generates_code = generates_code
    with suppress(NotLaunched):
        torch.compile(function, backend=backend, fullgraph=True)(*arguments)


def compile_layer(dtype, options, lengths, generates_code=True):
    """Code is generated for the last length. After another length, its shapes are left open."""
    model = tzoo.build("decoder", vocab_size=8, depth=1, **options).train()
    with HollowDevice():
        model.to(CUDA).compile_blocks()
    for length in lengths:
        documents = (torch.arange(length) // (length % 500 + 100) + 1).expand(2, -1)
        with torch.autocast("cuda", dtype):
            with HollowDevice(), kernels_used(training=True) as used:
                x = torch.empty(2, length, options["dim"], device=CUDA, requires_grad=True)
                documents = upload(documents, CUDA)
                [context] = model.stack.plan(x, Tokens.of(documents, None, documents))
            is_last = length == lengths[-1]
            layer = model.stack.blocks[0].branches
            lower(layer, x, context, generates_code=generates_code and is_last)
    return used


@torch.no_grad()
def compile_step(dtype, decoder):
    """The static step of decoding, after a prompt and the one step that always runs uncompiled."""
    model, cache = tzoo.build("decoder", vocab_size=8, **decoder).eval(), Cache()
    with HollowDevice():
        ids = upload(torch.zeros(2, 5, dtype=torch.long), CUDA)
        model.to(CUDA, dtype)(ids, cache=cache)
        cache = StaticCache(cache, torch.arange(2, device=CUDA), 64, 0, None)
        arguments = model, cache, ids[:, :1].clone(), None
        static.step(*arguments)
    lower(static.step, *arguments)


def compile_trial(dtype, width):
    """The call by which `kernel: auto` finds out whether it can use FlexAttention."""
    with HollowDevice():
        how = {"dtype": dtype, "device": CUDA, "requires_grad": True}
        inputs = [torch.empty(1, 1, flex.BLOCK, width, **how) for _ in "qkv"]
    lower(flex._trial, *inputs)


BY_ARGUMENT = {"options": compile_layer, "decoder": compile_step, "width": compile_trial}

if __name__ == "__main__":
    compiled = install(sys.argv[1], int(sys.argv[2]))
    for case in json.load(sys.stdin):
        compiled.clear()
        backend.graphs = 0
        torch.compiler.reset()
        [function] = (it for key, it in BY_ARGUMENT.items() if key in case)
        attention = function(**case | {"dtype": getattr(torch, case["dtype"])})
        found = {"attention": attention, "kernels": compiled, "graphs": backend.graphs}
        print(json.dumps(found), flush=True)
