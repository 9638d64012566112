"""Runs each token through its chosen experts, in the way that suits the device."""

from typing import Any

import torch
from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.declarations import declares
from tzoo.ops import grouped
from tzoo.ops.exporting import is_exporting
from tzoo.ops.hardware import compute_dtype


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
        up, down = (self._maps(name, x.dtype, context) for name in ("up", "down"))
        x = x.index_select(0, tiles.sources // chosen.shape[1]).unflatten(0, (-1, tiles.size))
        inner = first.inner(grouped.grouped_linear(x, *up, tiles)).to(x.dtype)
        x = grouped.grouped_linear(inner, *down, tiles).flatten(0, 1)
        return _weighted_sum(x, tiles.places, gates)

    def _maps(
        self, name: str, dtype: torch.dtype, context: Context
    ) -> tuple[Tensor | list[Tensor], Tensor | None]:
        """All experts' weights and biases of one name. Decoding stacks them only once."""
        if context.cache and (context.layer, name) in context.cache.constants:
            return context.cache.constants[context.layer, name]
        maps = [getattr(expert, name) for expert in self]
        # An int8 weight gives its floats when it is indexed.
        weights = [it.weight if isinstance(it.weight, Tensor) else it.weight[:] for it in maps]
        biases = None if maps[0].bias is None else torch.stack([it.bias for it in maps])
        if not context.cache or torch.is_grad_enabled():
            return weights, biases
        context.cache.constants[context.layer, name] = made = torch.stack(weights).to(dtype), biases
        return made

    def _all_on_all(self, rows: Tensor, chosen: Tensor, gates: Tensor, context: Context) -> Tensor:
        """Every expert reads every token, with a weight of 0 if it was not chosen."""
        weights = gates.new_zeros(rows.shape[0], len(self)).scatter(-1, chosen, gates)
        outputs = torch.stack([expert(rows, context) for expert in self], -1)
        return (outputs * weights[:, None]).sum(-1).to(rows.dtype)


def _rounded_up(rows: int) -> int:
    """To one of few sizes. oneDNN compiles a kernel for each, which takes as long as running it."""
    octave = 2 ** max(rows.bit_length() - 1, 0)
    return rows + -rows % min(octave, max(octave // 8, 32))


def _weighted_sum(outputs: Tensor, places: Tensor, gates: Tensor) -> Tensor:
    own = outputs.index_select(0, places).unflatten(0, gates.shape)
    return (own * gates[..., None]).sum(1).to(gates.dtype)
