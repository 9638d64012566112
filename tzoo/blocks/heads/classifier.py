from typing import ClassVar, Literal

import torch
from torch import Tensor

from tzoo.blocks.activations import ACTIVATIONS, Activation
from tzoo.blocks.dropout import Dropout
from tzoo.blocks.heads.attention_pooling import AttentionPooling
from tzoo.blocks.heads.base import Head, HeadSizes, Predicts, Readout
from tzoo.blocks.linear import Linear
from tzoo.core.errors import TzooError
from tzoo.core.options import Probability
from tzoo.ops.tokens import Tokens, readable


class TokenClassifier(Head):
    """Logits over the classes at each token."""

    predicts: ClassVar[Predicts] = "token_classes"

    transform: Activation | None = None
    """With an activation: a linear map and that activation come first, as in BERT's pooler."""
    norm: bool = False
    """A norm follows any `transform`, as in ModernBERT."""
    dropout: Probability | None = None
    """Dropout before the output layer; as the model's if unset."""
    bias: bool | None = None
    """The output layer has a bias; as the model's other maps if unset."""

    def build(self, sizes: HeadSizes) -> Readout:
        return ClassReadout(self, sizes, None)


class Classifier(TokenClassifier):
    """Logits for the whole input."""

    predicts: ClassVar[Predicts] = "classes"

    pooling: Literal["cls", "first", "mean", "last", "cls_mean", "attention"] | None = None
    """Reads the first token, the mean or the last; if unset, `last` if causal and else `cls`.
    `cls` makes the first token global, and `first` does not. `cls_mean` joins `cls` and the mean of
    the others (DINOv2). With `attention` a trained query reads all tokens (Zhai et al., 2022)."""

    def build(self, sizes: HeadSizes) -> Readout:
        return ClassReadout(self, sizes, self.pooling or ("last" if sizes.causal else "cls"))

    @property
    def reads_first_token(self) -> bool:
        return self.pooling in (None, "cls", "cls_mean")

    def conflict(self, causal: bool, images: bool) -> str | None:
        if causal and self.pooling in ("cls", "first", "cls_mean"):
            return "in a causal stack the first token sees nothing; pool by `last` or `mean`"
        return None


class ClassReadout(Readout):
    def __init__(self, options: TokenClassifier, sizes: HeadSizes, pooling: str | None) -> None:
        super().__init__()
        stack = sizes.stack
        self.pooling = pooling
        self.activation = options.transform and ACTIVATIONS[options.transform]
        self.attention = AttentionPooling(stack) if pooling == "attention" else None
        width = 2 * stack.dim if pooling == "cls_mean" else stack.dim
        self.transform = Linear(width, width, stack.bias) if options.transform else None
        self.norm = stack.norm.build(width, stack.bias) if options.norm else None
        self.dropout = Dropout(stack.dropout if options.dropout is None else options.dropout)
        bias = stack.bias if options.bias is None else options.bias
        self.output = Linear(width, sizes.classes(), bias)

    def pool(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        if self.pooling is None:
            return hidden
        may_be_packed = tokens.layout is None and tokens.edges is None and readable(hidden)
        if may_be_packed and tokens.host.segment.max() > 1:
            raise TzooError("a classifier labels one document a row; do not pack its input.")
        real = tokens.real[:, 0]
        if self.attention:
            return self.attention(hidden, real)
        if self.pooling == "mean":
            return _mean(hidden, real)
        index = self._pooled_place(tokens)[..., None]
        one = hidden.gather(1, index.expand(hidden.shape[0], 1, hidden.shape[-1]))[:, 0]
        if self.pooling == "cls_mean":
            return torch.cat([one, _mean(hidden, tokens.position[:, 0] > 0)], -1)
        return one

    def reads(self, tokens: Tokens, scored: Tensor | None) -> Tensor | None:
        if self.pooling is None:
            return scored
        real = tokens.real[:, 0]
        if self.pooling not in ("cls", "first", "last"):
            return real
        return torch.arange(tokens.length, device=real.device) == self._pooled_place(tokens)

    def _pooled_place(self, tokens: Tokens) -> Tensor:
        real = tokens.real[:, 0]
        # argmax gives the first of equals: the first real token, or where the count peaks.
        return (real.cumsum(1) if self.pooling == "last" else real.long()).argmax(1, keepdim=True)

    def features(self, pooled: Tensor) -> Tensor:
        if self.transform and self.activation:
            pooled = self.activation(self.transform(pooled))
        return self.dropout(self.norm(pooled) if self.norm else pooled)


def _mean(hidden: Tensor, chosen: Tensor) -> Tensor:
    return (hidden * chosen[..., None]).sum(1) / chosen.sum(1, keepdim=True).clamp(min=1)
