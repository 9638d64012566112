"""Changes to a model that last only while it trains: frozen parts, LoRA, recomputed blocks."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tzoo.blocks.hooks import tokenwise_hook
from tzoo.core.errors import TzooError
from tzoo.core.options import Options
from tzoo.models.storage import merged_lora
from tzoo.ops.shards import is_sharded, local, whole

if TYPE_CHECKING:
    from tzoo.models.base import Model

_INPUT = re.compile(r"(text\.|image\.)?(\w*embedding|stem|cls|\w+\.position)\.")


class Lora(Options):
    """Low-rank updates to the blocks' linear maps (Hu et al., 2022)."""

    rank: PositiveInt = 8
    """The rank of each update."""
    alpha: PositiveFloat = 16.0
    """Updates are scaled by `alpha / rank`."""
    targets: tuple[str, ...] = ("*",)
    """Patterns for the names of the linear maps to adapt, as in `attention`."""
    train: tuple[str, ...] | None = None
    """Patterns for parameters to train in full; by default the head, unless it predicts tokens."""


class LowRank(nn.Module):
    """The product of two thin matrices, added to a linear map's output. It starts at zero."""

    def __init__(self, linear: nn.Linear, options: Lora) -> None:
        super().__init__()
        weight, (rows, columns) = linear.weight, linear.weight.shape
        bound = columns**-0.5
        # On the CPU for a sharded weight, so that it starts as it would on one device.
        like = torch.empty(0, dtype=weight.dtype) if is_sharded(weight) else weight
        self.a = nn.Parameter(like.new_empty(options.rank, columns).uniform_(-bound, bound))
        self.b = nn.Parameter(like.new_zeros(rows, options.rank))
        self.scale = options.alpha / options.rank
        self.hook = linear.register_forward_hook(_add_update)

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        thin = F.linear(x, self.a).reshape(-1, len(self.a))
        flat = output.reshape(len(thin), len(self.b))
        return torch.addmm(flat, thin, self.b.T, alpha=self.scale).view_as(output)


@tokenwise_hook
def _add_update(linear: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return linear.lora(inputs[0], output)


def adapt(model: "Model", freeze: int | Sequence[str] | None, lora: Lora | None) -> "Model":
    """Decides, in place, which parameters train."""
    if lora:
        _add_lora(model, lora)
    frozen: Iterable[nn.Parameter] = ()
    if isinstance(freeze, int):
        frozen = _lowest(model, freeze)
    elif freeze:
        frozen = _matching(model.named_parameters(remove_duplicate=False), freeze, "train.freeze")
    for parameter in frozen:
        parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise TzooError("train.freeze: this leaves nothing to train. Freeze less.")
    return model


def merge_lora(model: nn.Module) -> None:
    """Folds each update into its weight, which leaves a plain model."""
    for module in list(model.modules()):
        if isinstance(update := getattr(module, "lora", None), LowRank):
            weight = local(module.get_parameter("weight").detach())
            weight.copy_(merged_lora(weight, whole(update.a), local(update.b), update.scale))
            update.hook.remove()
            del module.lora


def recompute_blocks(model: "Model") -> None:
    """Keeps only each block's input, and computes the rest again in the backward pass."""
    for block in model.blocks():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)  # type: ignore[method-assign]


def _add_lora(model: "Model", lora: Lora) -> None:
    inside = {module for block in model.blocks() for module in block.modules()}
    linear = [(n, m) for n, m in model.named_modules() if m in inside and isinstance(m, nn.Linear)]
    patterns = lora.train
    if patterns is None:
        patterns = ("head",) if model.options.dump()["head"]["type"] not in ("lm", "none") else ()
    whole = _matching(model.named_parameters(remove_duplicate=False), patterns, "train.lora.train")
    model.requires_grad_(False)
    for parameter in whole:
        parameter.requires_grad_(True)
    for module in _matching(linear, lora.targets, "train.lora.targets"):
        module.lora = LowRank(module, lora)


def _lowest(model: "Model", layers: int) -> list[nn.Parameter]:
    """The embeddings and the first `layers` blocks."""
    blocks = list(model.blocks())
    if layers > len(blocks):
        raise TzooError(f"train.freeze: the model has {len(blocks)} layers, fewer than {layers}.")
    embeddings = [p for name, p in model.named_parameters() if _INPUT.match(name)]
    return [*embeddings, *(p for block in blocks[:layers] for p in block.parameters())]


def _matching(named: Iterable[tuple[str, Any]], patterns: Sequence[str], key: str) -> list[Any]:
    """What the patterns name, in the model's order. A pattern matches whole parts of a name."""
    known = dict(named)
    found = set()
    for pattern in patterns:
        names = {name for name in known if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not names:
            parts = dict.fromkeys(p for name in known for p in name.split(".") if not p.isdigit())
            raise TzooError(
                f"{key}: '{pattern}' matches nothing. Names look like '{[*known][len(known) // 2]}'"
                f" and are made of: {', '.join(parts)}."
            )
        found |= names
    return list(dict.fromkeys(value for name, value in known.items() if name in found))
