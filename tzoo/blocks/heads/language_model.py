from typing import ClassVar

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from tzoo.blocks.activations import ACTIVATIONS, Activation
from tzoo.blocks.heads.base import Head, HeadSizes, Predicts, Readout
from tzoo.blocks.linear import Linear


class LanguageModel(Head):
    """Logits over the vocabulary at each token."""

    predicts: ClassVar[Predicts] = "tokens"

    tied: bool = True
    """The output layer is the token embedding."""
    transform: Activation | None = None
    """With an activation: a linear map, that activation and a norm come first, as in BERT."""
    bias: bool = False
    """The output layer has a bias."""
    scale: PositiveFloat = 1.0
    """Multiplies the states before the output layer; T5 uses 1 / sqrt(dim)."""
    cap: PositiveFloat | None = None
    """Bounds the logits smoothly, as `cap * tanh(logits / cap)`; Gemma 2 uses 30."""

    def build(self, sizes: HeadSizes) -> Readout:
        return VocabularyReadout(self, sizes)

    def conflict(self, causal: bool, images: bool) -> str | None:
        return "images have no vocabulary" if images else None


class VocabularyReadout(Readout):
    """A tied head holds no matrix of its own, so nothing that copies a model can untie it."""

    tables = ("output",)

    def __init__(self, options: LanguageModel, sizes: HeadSizes) -> None:
        super().__init__()
        stack, width, vocab_size = sizes.stack, sizes.embedding_dim, sizes.vocab_size
        assert width and vocab_size
        self.scale, self.cap = options.scale, options.cap
        self.activation = options.transform and ACTIVATIONS[options.transform]
        maps = options.transform or width != stack.dim
        self.transform = Linear(stack.dim, width, stack.bias) if maps else None
        self.norm = stack.norm.build(width, stack.bias) if options.transform else None
        self.output = None if options.tied else Linear(width, vocab_size, bias=False)
        self.bias = nn.Parameter(torch.zeros(vocab_size)) if options.bias else None

    def features(self, pooled: Tensor) -> Tensor:
        x = self.transform(pooled) if self.transform else pooled
        if self.activation and self.norm:
            x = self.norm(self.activation(x).to(pooled.dtype))
        return x if self.scale == 1 else x * self.scale

    def weights(self, table: Tensor | None) -> tuple[Tensor, Tensor | None]:
        assert table is not None
        return self.output.weight if self.output else table, self.bias
