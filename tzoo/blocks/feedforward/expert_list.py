"""Runs each token through its chosen experts, in the way that suits the device."""

from typing import Any

import torch
from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.declarations import declares
from tzoo.blocks.linear import Linear
from tzoo.ops import grouped
from tzoo.ops.exporting import is_exporting
from tzoo.ops.hardware import compute_dtype

_MAPS = "up", "down"


class ExpertList(nn.ModuleList):
    """Each expert is a module of its own, so LoRA, Muon and int8 treat it as any feed-forward."""

    def forward(
        self, rows: Tensor, chosen: Tensor, gates: Tensor, real: Tensor | None, context: Context
    ) -> Tensor:
        """For each of the `rows`, the sum of its `chosen` experts' outputs times their `gates`.

        Rows that are not `real` have gates of 0.
        """
        if is_exporting():
            return self._all_on_all(rows, chosen, gates, context)
        static = rows.is_meta or bool(context.cache and context.cache.static)
        if (static or not rows.is_cpu or torch.compiler.is_compiling()) and self._groupable():
            return self._grouped(rows, chosen, gates, context)
        if static:
            return self._all_on_all(rows, chosen, gates, context)
        return context.eagerly(self._one_by_one, rows, chosen, gates, real, context)

    def share_storage(self) -> None:
        """Lays the experts' weights side by side, so that decoding needs no stacked copy."""
        for name in _MAPS if self._groupable() else ():
            weights = [getattr(expert, name).weight for expert in self]
            if isinstance(weights[0], Tensor):
                grouped.share_storage(weights)

    def _groupable(self) -> bool:
        """Grouped products call no module, and so would miss a wrapper or any hook but LoRA's."""
        if not all(declares(it, "groupable") and _has_hooks(it, 0) for it in self):
            return False
        for name in _MAPS:
            maps = [getattr(expert, name) for expert in self]
            adapted = hasattr(maps[0], "lora")
            alike = all(type(it) is Linear and hasattr(it, "lora") == adapted for it in maps)
            if not (alike and all(_has_hooks(it, int(adapted)) for it in maps)):
                return False
        return True

    def _one_by_one(
        self, rows: Tensor, chosen: Tensor, gates: Tensor, real: Tensor | None, context: Context
    ) -> Tensor:
        """The fastest way on a CPU, where an expert's inner values stay in the cache."""
        count = len(self)
        groups = (chosen if real is None else chosen.masked_fill(~real, count)).flatten()
        loads = grouped.group_sizes(groups, count + 1)  # the last counts padding
        rounds = rows.is_cpu and rows.dtype != torch.float64 and declares(self[0], "groupable")
        rooms = [_rounded_up(load) if rounds else load for load in loads.tolist()]
        sources, places = grouped.laid_out(groups, loads, loads.new_tensor(rooms), sum(rooms))
        *parts, padding = rows.index_select(0, sources // chosen.shape[1]).split(rooms)
        # An idle expert still runs in training: DDP and FSDP wait for every parameter's gradient.
        outputs = [
            expert(part, context) if len(part) or torch.is_grad_enabled() else part
            for expert, part in zip(self, parts, strict=True)
        ]
        return _weighted_sum(torch.cat([*outputs, torch.zeros_like(padding)]), places, gates)

    def _grouped(self, rows: Tensor, chosen: Tensor, gates: Tensor, context: Context) -> Tensor:
        first: Any = self[0]
        x = rows.to(compute_dtype(rows))
        widths = x.shape[1], first.down.in_features
        fused = grouped.has_fused_kernel(x, len(self), widths)
        tiles = grouped.tiled(chosen.flatten(), len(self), fused)
        x = x.index_select(0, tiles.sources // chosen.shape[1]).unflatten(0, (-1, tiles.size))
        inner = first.inner(self._map("up", x, tiles, context)).to(x.dtype)
        x = self._map("down", inner, tiles, context).flatten(0, 1)
        return _weighted_sum(x, tiles.places, gates)

    def _map(self, name: str, x: Tensor, tiles: grouped.Tiles, context: Context) -> Tensor:
        """Each tile through its expert's linear map of that name, with any low-rank update."""
        y = grouped.grouped_linear(x, *self._weights(name, x.dtype, context), tiles)
        if not hasattr(getattr(self[0], name), "lora"):
            return y
        updates = [getattr(expert, name).lora for expert in self]
        if updates[0].a.shape[0] % grouped.FUSED_WIDTH:
            tiles = tiles._replace(ends=None)
        thin = grouped.grouped_linear(x, [it.a for it in updates], None, tiles)
        update = grouped.grouped_linear(thin, [it.b for it in updates], None, tiles)
        return y + updates[0].scale * update

    def _weights(
        self, name: str, dtype: torch.dtype, context: Context
    ) -> tuple[Tensor | list[Tensor], Tensor | None]:
        """All experts' weights and biases of one name. Static decoding stacks them only once."""
        cache = context.cache
        if cache and (context.layer, name) in cache.constants:
            return cache.constants[context.layer, name]
        maps = [getattr(expert, name) for expert in self]
        # An int8 weight gives its floats when it is indexed.
        weights = [it.weight if isinstance(it.weight, Tensor) else it.weight[:] for it in maps]
        biases = None if maps[0].bias is None else torch.stack([it.bias for it in maps])
        if not (cache and cache.static) or torch.is_grad_enabled():
            return weights, biases
        cache.constants[context.layer, name] = made = grouped.stacked(weights).to(dtype), biases
        return made

    def _all_on_all(self, rows: Tensor, chosen: Tensor, gates: Tensor, context: Context) -> Tensor:
        """Every expert reads every token, with a weight of 0 if it was not chosen."""
        weights = gates.new_zeros(rows.shape[0], len(self)).scatter(-1, chosen, gates)
        outputs = torch.stack([expert(rows, context) for expert in self], -1)
        return (outputs * weights[:, None]).sum(-1).to(rows.dtype)


def _has_hooks(module: nn.Module, count: int) -> bool:
    return len(module._forward_hooks) == count and not module._forward_pre_hooks


def _rounded_up(rows: int) -> int:
    """To one of few sizes. oneDNN compiles a kernel for each, which takes as long as running it."""
    octave = 2 ** max(rows.bit_length() - 1, 0)
    return rows + -rows % min(octave, max(octave // 8, 32))


def _weighted_sum(outputs: Tensor, places: Tensor, gates: Tensor) -> Tensor:
    own = outputs.index_select(0, places).unflatten(0, gates.shape)
    return (own * gates[..., None]).sum(1).to(gates.dtype)
