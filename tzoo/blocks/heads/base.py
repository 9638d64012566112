from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor, nn

from tzoo.blocks.options import StackOptions
from tzoo.core.errors import TzooError
from tzoo.core.options import Part
from tzoo.ops.activations import soft_cap
from tzoo.ops.tokens import Tokens

Predicts = Literal["states", "tokens", "classes", "token_classes", "spans", "pixels"]


@dataclass(frozen=True)
class HeadSizes:
    """What a head's `build` is given."""

    stack: StackOptions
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
    cap: float | None = None
    """If set, the logits are `cap * tanh(logits / cap)`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A head that pools in its own way reads every token, unless it also says which.
        if "pool" in vars(cls) and "reads" not in vars(cls):
            cls.reads = lambda self, tokens, scored: None  # type: ignore[method-assign]

    def pool(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        return hidden

    def reads(self, tokens: Tokens, scored: Tensor | None) -> Tensor | None:
        """Which tokens' states decide the outputs that are `scored`; None if any may."""
        return scored

    def features(self, pooled: Tensor) -> Tensor:
        return pooled

    def weights(self, table: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The last map's weight and bias. `table` is the token embedding, if there is one."""
        output = self.get_submodule("output")
        return output.weight, output.bias  # type: ignore[return-value]

    def capped(self, logits: Tensor) -> Tensor:
        return soft_cap(logits, self.cap)


class Head(Part, ABC):
    kind: ClassVar[str] = "head"
    predicts: ClassVar[Predicts | None] = None
    """What its outputs are. If unset: `classes` if its readout pools, else `token_classes`."""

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

    predicts: ClassVar[Predicts] = "states"

    def build(self, sizes: HeadSizes) -> None:
        return None
