"""Lets a plain module, which knows nothing of padding, packing or caches, serve in a layer."""

import inspect

import torch
from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.declarations import declares
from tzoo.blocks.layer_options import LayerOptions
from tzoo.core.errors import TzooError
from tzoo.ops import documents
from tzoo.ops.tokens import Tokens, readable

# A module that has `nn.MultiheadAttention`'s arguments gets its input as query, key and value.
_MULTIHEAD_CALL = {"query", "key", "value", "attn_mask", "need_weights"}


def as_mixer(module: nn.Module, stack: LayerOptions) -> nn.Module:
    """`module` maps (batch, length, dim) to the same, or to a tuple that begins with that."""
    return EachDocument(module, stack.causal)


def as_feedforward(module: nn.Module, stack: LayerOptions) -> nn.Module:
    """It is taken to mix tokens, unless its class sets `tokenwise = True`."""
    return EachToken(module) if declares(module, "tokenwise") else as_mixer(module, stack)


class EachToken(nn.Module):
    """Calls a plain module on the tokens that are needed, in any shape."""

    tokenwise = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return _checked(self.module, self.module(x), x)


class EachDocument(nn.Module):
    """Calls a plain module on whole documents without padding, those of one length together."""

    mixes_tokens = True
    ignores_padding = True

    def __init__(self, module: nn.Module, causal: bool) -> None:
        super().__init__()
        self.module, self.causal = module, causal
        self.takes_keys = inspect.signature(module.forward).parameters.keys() >= _MULTIHEAD_CALL

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if x.ndim != 3:
            raise TzooError(
                f"{type(self.module).__name__} is given single tokens here. Set tokenwise = True "
                "on its class if it treats each token alone."
            )
        if context.tokens.layout is not None or x.is_meta:
            return self.unpadded(x)
        return context.eagerly(self._by_length, x, context.tokens)

    def unpadded(self, x: Tensor) -> Tensor:
        if getattr(self.module, "batch_first", True):
            return self._call(x, x.shape[1])
        return self._call(x.transpose(0, 1), x.shape[1]).transpose(0, 1)

    def _call(self, x: Tensor, length: int) -> Tensor:
        if not self.takes_keys:
            return _checked(self.module, self.module(x), x)
        later = x.new_ones(length, length, dtype=torch.bool).triu(1) if self.causal else None
        return _checked(self.module, self.module(x, x, x, attn_mask=later, need_weights=False), x)

    def _by_length(self, x: Tensor, tokens: Tokens) -> Tensor:
        if not readable(x):
            raise TzooError(
                f"{type(self.module).__name__} is given each document alone, which a graph with "
                "padding cannot do. Write it as a Mixer that reads context.tokens."
            )
        groups = documents.by_length(tokens, len(x))
        if not groups:  # all is padding, but DDP and FSDP wait for every parameter's gradient
            return self.unpadded(x) * 0
        rows, places = x.flatten(0, 1), torch.cat([group.flatten() for group in groups])
        # One gather for all groups: each would get a gradient as large as the batch.
        parts = rows.index_select(0, places).split([group.numel() for group in groups])
        pairs = zip(parts, groups, strict=True)
        found = torch.cat([self.unpadded(it.view(*at.shape, -1)).flatten(0, 1) for it, at in pairs])
        return found.new_zeros(rows.shape).index_copy(0, places, found).view_as(x)


def _checked(module: nn.Module, output: Tensor | tuple[Tensor, ...], x: Tensor) -> Tensor:
    first = output[0] if isinstance(output, tuple) else output
    if not (isinstance(first, Tensor) and first.shape == x.shape):
        found = f"shape {tuple(first.shape)}" if isinstance(first, Tensor) else type(first).__name__
        raise TzooError(
            f"{type(module).__name__} gave {found} for an input of shape {tuple(x.shape)}. "
            "Make it return a tensor of its input's shape."
        )
    return first
