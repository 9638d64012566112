"""Trains and scores a model whose weights are sharded over the ranks."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tzoo.blocks.hooks import tokenwise_hook
from tzoo.blocks.roles import roles
from tzoo.core.errors import TzooError
from tzoo.models.base import Model
from tzoo.models.layerwise import in_layers, like, shard_layers, stand_ins, swap, swapped
from tzoo.ops.host_sums import summed_over_ranks
from tzoo.ops.shards import is_sharded, wholes
from tzoo.training import ranks
from tzoo.training.settings import Train
from tzoo.training.setup import Setup


def mesh_for(setup: Setup, device: torch.device) -> Any:
    """The mesh that a run of tzoo's own shards its model over, or None if it stays whole."""
    shards = setup.run.train.shards and ranks.joined() and not setup.options.quantization
    return mesh(setup.run.train, device, ranks.local_size()) if shards else None


def mesh(train: Train, device: torch.device, local_size: int) -> Any:
    """Weights are sharded along its last axis, and repeated along any other."""
    size = ranks.size()
    hybrid = train.strategy == "hsdp" and size > local_size
    shape = (size // local_size, local_size) if hybrid else (size,)
    return _mesh(dist.group.WORLD, device.type, shape)


@lru_cache(2)  # each mesh opens connections of its own
def _mesh(world: Any, device_type: str, shape: tuple[int, ...]) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    names = ("replicate", "shard")[-len(shape) :]
    return init_device_mesh(device_type, shape, mesh_dim_names=names)


class FullySharded:
    """Puts a model under FSDP2, in place, so that a device holds one whole layer at a time."""

    def __init__(self, model: Model, mesh: Any, precision: str) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        for name, weight in model.named_parameters():
            if weight.is_complex():
                raise TzooError(f"train.strategy: FSDP cannot shard the complex {name}. Use ddp.")
        shard_layers(model, mesh)
        state = model.state_dict(keep_vars=True)
        shards = {name: weight for name, weight in state.items() if is_sharded(weight)}
        swap(model, stand_ins(shards.values()))
        self._model, self._plain = model, _without_weights(model)

        # Under autocast only matrices are used in bfloat16, so only they are gathered in it. The
        # model gathers the layers' other parameters with its own, in float32 and all at once.
        narrow = precision == "bf16-mixed"
        gathered, reduced = (torch.bfloat16, torch.float32) if narrow else (None, None)
        policy = MixedPrecisionPolicy(gathered, reduced, cast_forward_inputs=False)
        scalars = {weight for weight in model.parameters() if not weight.ndim}
        hidden = {model.get_parameter(name) for name, it in roles(model).items() if it == "hidden"}
        layered = in_layers(model) & hidden if narrow else in_layers(model) - scalars
        fully_shard(model, mesh=mesh, ignored_params=layered | scalars)
        for layer in model.blocks():
            others = set(layer.parameters()) - layered
            fully_shard(layer, mesh=mesh, ignored_params=others, mp_policy=policy)
        model.load_state_dict(shards, strict=False, assign=True)
        for weight in scalars:  # FSDP takes none, so each rank keeps its own, as under DDP
            if weight.requires_grad:
                weight.register_hook(_averaged)

    @torch.inference_mode(False)
    def plain(self) -> Model:
        """A model without FSDP's hooks that shares the weights as they are now."""
        held, plain = dict(self._model.named_parameters()), self._plain
        swap(plain, {it: like(it, held[name]) for name, it in plain.named_parameters()})
        for name, _ in list(plain.named_buffers(remove_duplicate=False)):
            path, _, own = name.rpartition(".")
            setattr(plain.get_submodule(path), own, self._model.get_buffer(name))
        return plain


def _without_weights(model: Model) -> Model:
    """A copy in eval mode, with its parameters on the meta device."""
    replaced: dict[int, Any] = {id(old): new for old, new in stand_ins(model.parameters()).items()}
    return copy.deepcopy(model, replaced).eval()


def _averaged(gradient: Tensor) -> Tensor:
    return ranks.summed(gradient) / ranks.size()


@contextmanager
def streamed(model: Model) -> Iterator[None]:
    """Inside, a model with sharded weights runs without gradients, on each rank as it likes.

    All ranks enter together. A layer is gathered for each call, and is on the meta device between
    calls. FSDP's own gathers would hang here, since ranks that generate make unequally many calls.
    """
    if not any(map(is_sharded, model.parameters())):
        yield
        return
    layers, layered = list(model.blocks()), in_layers(model)
    absent = stand_ins(filter(is_sharded, layered))
    shards = [[it for it in layer.parameters() if it in absent] for layer in layers]
    rest = [it for it in model.parameters() if is_sharded(it) and it not in layered]
    present = ExitStack()

    def serve(wanted: int | None) -> None:
        """Gathers the layers that any rank waits for, until it is `wanted` or none waits."""
        asked = torch.arange(len(layers)) == (-1 if wanted is None else wanted)
        while len(waiting := summed_over_ranks(asked.int()).nonzero()):
            # The lowest first, so that ranks fall into step and share each gather.
            index = int(waiting[0])
            weights = {absent[shard]: it for shard, it in _gathered(shards[index]).items()}
            if index == wanted:
                present.enter_context(swapped(layers[index], weights))
                break

    @tokenwise_hook
    def drop(layer: nn.Module, inputs: tuple[Any, ...], output: object) -> None:
        present.close()
        if cache := inputs[1].cache:  # it may hold copies of the weights
            cache.constants.clear()

    with ExitStack() as undo:
        undo.enter_context(swapped(model, absent | _gathered(rest)))
        undo.push(present)
        for index, layer in enumerate(layers):
            fetch = tokenwise_hook(partial(lambda index, *_: serve(index), index))
            undo.enter_context(layer.register_forward_pre_hook(fetch, prepend=True))
            undo.enter_context(layer.register_forward_hook(drop, always_call=True))
        yield
        serve(None)


def _gathered(shards: list[nn.Parameter]) -> dict[nn.Parameter, nn.Parameter]:
    # Without a gradient, or autocast would keep its copy of every layer.
    with torch.inference_mode(False), torch.no_grad():
        weights = (nn.Parameter(it, requires_grad=False) for it in wholes(shards))
        return dict(zip(shards, weights, strict=True))
