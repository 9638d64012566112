"""Lets a plain module, which knows nothing of padding, packing or caches, serve in a layer."""

import torch
from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.declarations import declares
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.linear import evaluating
from tzoo.core.errors import TzooError
from tzoo.ops import documents
from tzoo.ops.tokens import Tokens, readable

_PROBE_LENGTH = 8


def as_mixer(module: nn.Module, stack: LayerOptions) -> nn.Module:
    """`module` maps (batch, length, dim) to the same, or to a tuple that begins with that."""
    wrapped = EachDocument(module)
    if stack.causal and torch.get_default_device().type != "meta":
        _refuse_to_see_ahead(wrapped, stack.dim)
    return wrapped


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

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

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
            return _checked(self.module, self.module(x), x)
        x = x.transpose(0, 1)
        return _checked(self.module, self.module(x), x).transpose(0, 1)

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


@torch.no_grad()
def _refuse_to_see_ahead(wrapped: EachDocument, dim: int) -> None:
    """A model that sees the tokens that it predicts scores well and has learnt nothing."""
    x, half = torch.randn(2, _PROBE_LENGTH, dim), _PROBE_LENGTH // 2
    changed = torch.cat([x[:, :half], torch.randn(2, half, dim)], 1)
    name = type(wrapped.module).__name__
    with evaluating(wrapped):
        try:
            before, after = (wrapped.unpadded(it)[:, :half] for it in (x, changed))
        except (TypeError, RuntimeError) as error:
            raise TzooError(
                f"{name} cannot be called with one tensor of shape {tuple(x.shape)}: {error}"
            ) from error
    if (before - after).abs().max() > 1e-4 * before.abs().max():
        raise TzooError(
            f"{name} lets a token see later tokens, so it cannot serve in a causal stack. Give its "
            "constructor an argument `causal` and hide later tokens when that is true."
        )
