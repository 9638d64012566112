"""Attention weights, and the figures that summarize them."""

import re
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from tzoo.analysis.inspection.inputs import InspectedInput
from tzoo.core.errors import TzooError
from tzoo.models import recording
from tzoo.models.base import Model
from tzoo.models.vit import Vit

_WEIGHTS = re.compile(r"(.+)\.(\d+)\.(\w+)\.weights")


@dataclass
class Maps:
    """One kind of attention in one stack, on one input."""

    stack: str
    kind: str
    """`attention` or `cross_attention`."""
    layers: list[int]
    weights: Tensor
    """(layers, heads, queries, keys)."""
    queries: list[str]
    keys: list[str]
    entropy: Tensor
    """(layers, heads): the mean entropy of a query's attention weights, in nats."""
    distance: Tensor | None
    """(layers, heads): the mean attention distance in tokens or pixels; None for cross."""

    def name_of(self, layer: int) -> str:
        return f"{self.stack}.{layer}.{self.kind}"


def record_maps(model: Model, shown: InspectedInput, prefix: str) -> list[Maps]:
    """Cross-attention comes first, then each stack's self-attention."""
    if not any(name.endswith(".weights") for name in recording.names(model)):
        raise TzooError("this model has no attention maps to show: its mixers record none.")
    device = next(model.parameters()).device
    with recording.record(model, "weights") as values:
        model(**{key: value.to(device) for key, value in shown.arguments.items()})
    grouped: dict[tuple[str, str], dict[int, Tensor]] = {}
    for name, weights in values.items():
        found = _WEIGHTS.fullmatch(name)
        assert found
        grouped.setdefault((found[1], found[3]), {})[int(found[2])] = weights[0].float().cpu()
    maps = []
    for (stack, kind), layers in grouped.items():
        weights, crosses = torch.stack(list(layers.values())), kind == "cross_attention"
        queries = keys = shown.decoder_tokens[:-1] if stack == "decoder" else shown.tokens
        if crosses:  # label each decoder step with the token that it predicts
            queries, keys = shown.decoder_tokens[1:], shown.tokens
        spread = torch.stack([entropy(layer) for layer in weights])
        far = None if crosses else torch.stack([_distance(model, layer) for layer in weights])
        maps.append(Maps(prefix + stack, kind, list(layers), weights, queries, keys, spread, far))
    return sorted(maps, key=lambda each: each.kind != "cross_attention")


def entropy(weights: Tensor) -> Tensor:
    return torch.special.entr(_shares(weights)).sum(-1).mean(-1)


def mean_distance(weights: Tensor, places: Tensor) -> Tensor:
    """The mean attention distance among the last tokens, whose coordinates are in `places`."""
    shares = _shares(weights[..., -len(places) :, -len(places) :])
    apart = torch.cdist(places, places, compute_mode="donot_use_mm_for_euclid_dist")
    return (shares * apart).sum((-2, -1)) / shares.sum((-2, -1)).clamp(min=1e-12)


def rollout(weights: Tensor) -> Tensor:
    """How much each output draws on each input, through all layers (Abnar and Zuidema, 2020)."""
    flow = identity = torch.eye(weights.shape[-1])
    for layer in weights:
        flow = (_shares(layer).mean(0) + identity) / 2 @ flow  # half goes by the residual stream
    return flow


def patch_rollout(options: Vit, weights: Tensor) -> Tensor:
    """(rows, columns): each patch's rollout into the CLS token, or its mean if pooled."""
    flow = rollout(weights)
    cls, patches = flow[: int(options.has_cls)], flow[-options.patches :]
    pooling = getattr(options.head, "pooling", None)
    if pooling == "cls_mean":
        patches = patches.mean(0, keepdim=True)
    pooled = pooling in ("mean", "cls_mean", "attention") or not options.has_cls
    read = torch.cat([cls, patches]) if pooled else cls
    return read.mean(0)[-options.patches :].view(options.grid)


def _distance(model: Model, weights: Tensor) -> Tensor:
    if model.options.interface == "vit":  # the CLS token has no coordinates and is left out
        options = cast(Vit, model.options)
        places = torch.cartesian_prod(*map(torch.arange, options.grid)) * options.patch_size
    else:
        places = torch.arange(weights.shape[-1])[:, None]
    return mean_distance(weights, places.float())


def _shares(weights: Tensor) -> Tensor:
    """Normalizes absolute weights to sum to 1. Linear attention with RoPE has negative ones."""
    return weights.abs() / weights.abs().sum(-1, keepdim=True).clamp(min=1e-30)
