"""What the families that read token ids share."""

from typing import Any

import torch
from torch import Tensor

from tzoo.blocks.cache import Cache
from tzoo.blocks.embeddings import TokenEmbedding
from tzoo.blocks.heads import HeadSizes, Readout
from tzoo.blocks.limits import Count, CountOrZero, Width
from tzoo.blocks.options import StackOptions
from tzoo.blocks.positions.base import DEFAULT_MAX_LENGTH, PositionEncoder
from tzoo.blocks.seeding import seeded
from tzoo.blocks.stack import Stack
from tzoo.core.errors import TzooError
from tzoo.core.options import Probability
from tzoo.models.base import Family
from tzoo.ops.tokens import Tokens


class TextFamily(Family):
    vocab_size: Count | None = None
    """Token ids run below this. The tokenizer sets it."""
    max_length: Count | None = None
    """Rows of a learned position table, 1,024 if unset. Other positions take any length."""
    token_types: CountOrZero = 0
    """Kinds of token that have an embedding, such as 2 for BERT's sentence pairs."""
    embedding_dim: Width | None = None
    """A narrower embedding that is projected up to `dim`, as in ALBERT."""
    embedding_projection: bool = False
    """Projects the embedding even where it is as wide as `dim`."""
    embedding_dropout: Probability | None = None
    """Dropout on the embeddings; as `dropout` if unset."""
    embedding_norm: bool = False
    """A norm on the embeddings, as in BERT."""
    embedding_scale: bool | None = None
    """Multiplies embeddings by the root of their width; if unset, only beside sinusoids."""

    @property
    def length_limit(self) -> int | None:
        bounded = any(stack.bounded for stack in self.stacks)
        return self.max_length or DEFAULT_MAX_LENGTH if bounded else None

    @property
    def embedding_width(self) -> int:
        return self.embedding_dim or self.dim

    def scales_embeddings(self, stack: Stack) -> bool:
        default = _has_unit_offsets(stack.options)
        return default if self.embedding_scale is None else self.embedding_scale

    def kept_from(self, trained: Family) -> dict[str, Any]:
        old, new = (set(map(_has_unit_offsets, it.stacks)) for it in (trained, self))
        changes = self.embedding_scale is None and old != new and len(old) == 1
        return super().kept_from(trained) | ({"embedding_scale": old.pop()} if changes else {})

    def build_embedding(self, vocab_size: int | None) -> TokenEmbedding:
        if vocab_size is None:
            raise TzooError("vocab_size: a model built without data needs it. Set it.")
        width = self.embedding_width
        projected = self.embedding_projection or width != self.dim
        dropout = self.dropout if self.embedding_dropout is None else self.embedding_dropout
        return TokenEmbedding(
            self, vocab_size, width, self.token_types, self.embedding_norm, projected, dropout
        )

    def build_stack(self, options: StackOptions, causal: bool, cross: bool = False) -> Stack:
        return Stack(
            options, PositionEncoder(options, causal, self.embedding_width, self.max_length), cross
        )

    def build_head(self, vocab_size: int | None) -> Readout | None:
        stack, width = self.stacks[-1], self.embedding_width
        with seeded("head"):
            return self.head.build(
                HeadSizes(stack, self.causal, self.num_classes, vocab_size, width)
            )


def _has_unit_offsets(stack: StackOptions) -> bool:
    return any(position.unit_offsets for position in stack.positions)


def require_ids(ids: Tensor) -> None:
    if not isinstance(ids, Tensor):
        raise TzooError(
            f"ids must be a tensor, not a {type(ids).__name__}. Make one with "
            "torch.tensor([model.tokenizer.encode(text)])."
        )
    if ids.ndim != 2 or not ids.numel() or ids.dtype not in (torch.int64, torch.int32):
        raise TzooError(
            f"ids must be integers of shape (batch, length), not empty; got {ids.dtype} "
            f"of shape {tuple(ids.shape)}."
        )


def locate(
    stack: Stack,
    ids: Tensor,
    attention_mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
    global_attention_mask: Tensor | None = None,
    prefix_lengths: Tensor | int | None = None,
    cache: Cache | None = None,
) -> Tokens:
    """The arguments of a call as the `Tokens` that `stack` reads."""
    require_ids(ids)
    if cache and segment_ids is not None:
        raise TzooError("a cache holds one document a row; do not pass segment_ids with it.")
    if cache and attention_mask is not None and attention_mask.shape[-1] > ids.shape[1]:
        attention_mask = attention_mask[..., cache.length :]  # it may cover the cached tokens too
    tokens = Tokens.of(ids, attention_mask, segment_ids)
    if cache:
        tokens = cache.place(tokens)
    if global_attention_mask is not None:
        if global_attention_mask.shape != ids.shape:
            raise TzooError(f"global_attention_mask needs the ids' shape, {tuple(ids.shape)}.")
        tokens = tokens.through_host(
            lambda it: it.with_global(it.beside(global_attention_mask).bool()[:, None])
        )
    if prefix_lengths is not None:
        if stack.options.longest_prefix() is None:
            raise TzooError("prefix_lengths has no effect on this model. Use attention: prefix.")
        tokens = tokens.through_host(lambda it: _with_prefix(it, torch.as_tensor(prefix_lengths)))
    return tokens


def _with_prefix(tokens: Tokens, lengths: Tensor) -> Tokens:
    return tokens.marked(
        prefix_length=tokens.beside(lengths).view(-1, 1, 1).expand(-1, 1, tokens.length)
    )
