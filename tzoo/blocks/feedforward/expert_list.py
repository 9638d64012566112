"""Runs each token through its chosen experts, in the way that suits the device."""

from typing import Any

import torch
from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.declarations import declares
from tzoo.ops import grouped
from tzoo.ops.hardware import compute_dtype

Stacked = tuple[Tensor, Tensor | None]
"""One map's weights and biases, of all experts."""


class ExpertList(nn.ModuleList):
    """Each expert is a module of its own, so LoRA, Muon and int8 treat it as any feed-forward."""

    def forward(
        self, rows: Tensor, chosen: Tensor, gates: Tensor, real: Tensor | None, context: Context
    ) -> Tensor:
        """For each of the `rows`, the sum of its `chosen` experts' outputs times their `gates`.

        Rows that are not `real` have gates of 0.
        """
        if torch.compiler.is_exporting():
            return self._all_on_all(rows, chosen, gates, context)
        static = rows.is_meta or bool(context.cache and context.cache.static)
        if (static or not rows.is_cpu or torch.compiler.is_compiling()) and self._groupable():
            return self._grouped(rows, chosen, gates, context)
        if static:
            return self._all_on_all(rows, chosen, gates, context)
        return context.eagerly(self._one_by_one, rows, chosen, gates, real, context)

    def _groupable(self) -> bool:
        """Grouped products call no expert, and so would miss hooks such as LoRA's."""
        experts: list[Any] = list(self)
        if not all(declares(expert, "groupable") for expert in experts):
            return False
        modules = [it for expert in experts for it in (expert, expert.up, expert.down)]
        return not any(it._forward_hooks or it._forward_pre_hooks for it in modules)

    def _one_by_one(
        self, rows: Tensor, chosen: Tensor, gates: Tensor, real: Tensor | None, context: Context
    ) -> Tensor:
        """The fastest way on a CPU, where an expert's inner values stay in the cache."""
        count, top_k = len(self), chosen.shape[1]
        chosen = (chosen if real is None else chosen.masked_fill(~real, count)).flatten()
        loads = grouped.group_sizes(chosen, count + 1).tolist()[:count]
        order = chosen.argsort(stable=True)[: sum(loads)]
        sources = order // top_k
        # An idle expert still runs in training: DDP and FSDP wait for every parameter's gradient.
        outputs = [
            expert(part, context) if len(part) or torch.is_grad_enabled() else part
            for expert, part in zip(self, rows.index_select(0, sources).split(loads), strict=True)
        ]
        weighted = torch.cat(outputs) * gates.flatten()[order, None]
        return torch.zeros_like(rows).index_add_(0, sources, weighted.to(rows.dtype))

    def _grouped(self, rows: Tensor, chosen: Tensor, gates: Tensor, context: Context) -> Tensor:
        up, down = self._weights(compute_dtype(rows), context)
        fused = grouped.has_fused_kernel(up[0]) and grouped.has_fused_kernel(down[0])
        tiles = grouped.tiled(chosen.flatten(), len(self), fused)
        x = rows.to(up[0].dtype).index_select(0, tiles.sources // chosen.shape[1])
        first: Any = self[0]
        x = first.inner(grouped.grouped_linear(x.unflatten(0, (-1, tiles.size)), *up, tiles))
        x = grouped.grouped_linear(x.to(down[0].dtype), *down, tiles).flatten(0, 1)
        outputs = x.index_select(0, tiles.places).unflatten(0, chosen.shape)
        return (outputs * gates[..., None]).sum(1).to(rows.dtype)

    def _weights(self, dtype: torch.dtype, context: Context) -> list[Stacked]:
        """In training this copy stands in for autocast's. In decoding it is made only once."""
        made = context.cache.constants if context.cache else {}
        if (key := (context.layer, "experts") if context.cache else None) not in made:
            made[key] = [_stacked([getattr(it, name) for it in self], dtype) for name in _MAPS]
        return made[key]

    def _all_on_all(self, rows: Tensor, chosen: Tensor, gates: Tensor, context: Context) -> Tensor:
        """Every expert reads every token, with a weight of 0 if it was not chosen."""
        weights = gates.new_zeros(rows.shape[0], len(self)).scatter(-1, chosen, gates)
        outputs = torch.stack([expert(rows, context) for expert in self], -1)
        return (outputs * weights[:, None]).sum(-1).to(rows.dtype)


_MAPS = "up", "down"


def _stacked(maps: list[nn.Linear], dtype: torch.dtype) -> Stacked:
    # An int8 weight gives its floats when it is indexed.
    weights = [it.weight if isinstance(it.weight, Tensor) else it.weight[:] for it in maps]
    biases = None if maps[0].bias is None else torch.stack([it.bias for it in maps])
    return torch.stack([it.to(dtype) for it in weights]), biases
