"""From a stack's hidden states to what the model returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from tzoo.blocks.dropout import Dropout
from tzoo.blocks.feedforward import ACTIVATIONS, Activation
from tzoo.blocks.linear import Linear
from tzoo.blocks.tokens import Tokens, readable
from tzoo.core.errors import TzooError
from tzoo.core.options import Part, Probability

if TYPE_CHECKING:
    from tzoo.blocks.options import StackOptions


@dataclass(frozen=True)
class HeadSizes:
    stack: "StackOptions"
    causal: bool
    num_classes: int | None
    vocab_size: int | None = None
    embedding_dim: int | None = None

    def classes(self) -> int:
        if self.num_classes is None:
            raise TzooError("num_classes: this head needs it. Set it, or train on labelled data.")
        return self.num_classes


class Readout(nn.Module):
    """Logits are a linear map of `features(pool(hidden))`, so that any head's loss can be fused."""

    roles: ClassVar[dict[str, str]] = {"*": "output"}

    def pool(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        return hidden

    def reads(self, tokens: Tokens, scored: Tensor | None) -> Tensor | None:
        """Which tokens' states decide the outputs that are `scored`, unless all may."""
        return scored if type(self).pool is Readout.pool else None

    def features(self, pooled: Tensor) -> Tensor:
        return pooled

    def weights(self, table: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The last map's weight and bias. `table` is the token embedding, if there is one."""
        output = self.get_submodule("output")
        return output.weight, output.bias  # type: ignore[return-value]


class Head(Part, ABC):
    kind: ClassVar[str] = "head"

    @abstractmethod
    def build(self, sizes: HeadSizes) -> Readout | None: ...

    @property
    def reads_first_token(self) -> bool:
        """Whether the first token must summarize the input, and so be global."""
        return False

    def conflict(self, causal: bool, images: bool) -> str | None:
        """Why it has no meaning in such a model, if so. The config is then refused."""
        return None


class NoHead(Head):
    """The model returns its hidden states."""

    def build(self, sizes: HeadSizes) -> None:
        return None


class LanguageModel(Head):
    """Logits over the vocabulary at each token."""

    tied: bool = True
    """The output layer is the token embedding."""
    transform: Activation | None = None
    """With an activation: a linear map, that activation and a norm come first, as in BERT."""
    bias: bool = False
    """The output layer has a bias."""
    scale: PositiveFloat = 1.0
    """Multiplies the states before the output layer; T5 uses 1 / sqrt(dim)."""

    def build(self, sizes: HeadSizes) -> Readout:
        return VocabularyReadout(self, sizes)

    def conflict(self, causal: bool, images: bool) -> str | None:
        return "images have no vocabulary" if images else None


class VocabularyReadout(Readout):
    """A tied head holds no matrix of its own, so nothing that copies a model can untie it."""

    def __init__(self, options: LanguageModel, sizes: HeadSizes) -> None:
        super().__init__()
        stack, width, vocab_size = sizes.stack, sizes.embedding_dim, sizes.vocab_size
        assert width and vocab_size
        self.scale = options.scale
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


class TokenClassifier(Head):
    """Logits over the classes at each token."""

    transform: Activation | None = None
    """With an activation: a linear map and that activation come first, as in BERT's pooler."""
    dropout: Probability | None = None
    """Dropout before the output layer; as the model's if unset."""
    bias: bool | None = None
    """The output layer has a bias; as the model's other maps if unset."""

    def build(self, sizes: HeadSizes) -> Readout:
        return ClassReadout(self, sizes, None)


class Classifier(TokenClassifier):
    """Logits for the whole input."""

    pooling: Literal["cls", "mean", "last"] | None = None
    """Reads the first token, the mean or the last; if unset, `last` if causal and else `cls`."""

    def build(self, sizes: HeadSizes) -> Readout:
        return ClassReadout(self, sizes, self.pooling or ("last" if sizes.causal else "cls"))

    @property
    def reads_first_token(self) -> bool:
        return self.pooling in (None, "cls")

    def conflict(self, causal: bool, images: bool) -> str | None:
        if causal and self.pooling == "cls":
            return "in a causal stack the first token sees nothing; pool by `last` or `mean`"
        return None


class ClassReadout(Readout):
    def __init__(self, options: TokenClassifier, sizes: HeadSizes, pooling: str | None) -> None:
        super().__init__()
        stack = sizes.stack
        self.pooling = pooling
        self.activation = options.transform and ACTIVATIONS[options.transform]
        self.transform = Linear(stack.dim, stack.dim, stack.bias) if options.transform else None
        self.dropout = Dropout(stack.dropout if options.dropout is None else options.dropout)
        bias = stack.bias if options.bias is None else options.bias
        self.output = Linear(stack.dim, sizes.classes(), bias)

    def pool(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        if self.pooling is None:
            return hidden
        may_be_packed = tokens.layout is None and tokens.edges is None and readable(hidden)
        if may_be_packed and tokens.segment.max() > 1:
            raise TzooError("a classifier labels one document a row; do not pack its input.")
        real = tokens.real[:, 0, :, None]
        if self.pooling == "mean":
            return (hidden * real).sum(1) / real.sum(1).clamp(min=1)
        index = self._pooled_place(tokens)[..., None]
        return hidden.gather(1, index.expand(hidden.shape[0], 1, hidden.shape[-1]))[:, 0]

    def reads(self, tokens: Tokens, scored: Tensor | None) -> Tensor | None:
        if type(self).pool is not ClassReadout.pool:
            return None
        if self.pooling is None:
            return scored
        real = tokens.real[:, 0]
        if self.pooling == "mean":
            return real
        return torch.arange(tokens.length, device=real.device) == self._pooled_place(tokens)

    def _pooled_place(self, tokens: Tokens) -> Tensor:
        real = tokens.real[:, 0]
        # argmax gives the first of equals: the first real token, or where the count peaks.
        return (real.long() if self.pooling == "cls" else real.cumsum(1)).argmax(1, keepdim=True)

    def features(self, pooled: Tensor) -> Tensor:
        if self.transform and self.activation:
            pooled = self.activation(self.transform(pooled))
        return self.dropout(pooled)
