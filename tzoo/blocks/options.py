"""The options of a stack of blocks."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeVar

from pydantic import PositiveFloat

from tzoo.blocks.feedforward import FeedForward
from tzoo.blocks.limits import Depth, Heads, Width
from tzoo.blocks.mixer import Mixer
from tzoo.blocks.norms import Norm
from tzoo.blocks.patterns.base import Pattern
from tzoo.blocks.positions.base import Position
from tzoo.core.errors import OptionError
from tzoo.core.options import Choice, Options, Part, Probability, as_written
from tzoo.ops.attention.dispatch import KernelName

T = TypeVar("T")


class StackOptions(Options):
    dim: Width = 256
    """The width of each token's state."""
    depth: Depth = 4
    """Layers."""
    heads: Heads = 4
    """Attention heads."""
    kv_heads: Heads | None = None
    """Heads of keys and values: fewer for grouped-query, 1 for multi-query attention."""
    head_dim: Width | None = None
    """The width of a head; dim / heads if unset."""
    attention: Annotated[tuple[Mixer, ...], Choice("attention", many=True)] = as_written("dense")
    """What self-attention sees. A list cycles over the layers."""
    position: Annotated[Position, Choice("position", "rotary")] = as_written("rotary")
    """How the stack learns where tokens are."""
    feedforward: Annotated[tuple[FeedForward, ...], Choice("feedforward", "mlp", True)] = (
        as_written("mlp")
    )
    """What each token does alone. A list cycles over the layers."""
    norm: Annotated[Norm, Choice("norm", "layer_norm")] = as_written("layer_norm")
    """The normalization."""
    norm_position: Literal["pre", "post"] = "pre"
    """Before each branch, or after its sum with the residual stream."""
    final_norm: bool | None = None
    """A norm after the last layer; if unset, only with `pre`."""
    qk_norm: bool = False
    """An RMS norm on each head's queries and keys."""
    attention_scale: PositiveFloat | None = None
    """Multiplies the scores; 1 / sqrt(head_dim) if unset."""
    bias: bool = True
    """Linear maps and layer norms have a bias."""
    dropout: Probability = 0.0
    """Dropout on the embeddings and on each branch's output."""
    attention_dropout: Probability | None = None
    """Dropout on the attention weights; as `dropout` if unset."""
    stochastic_depth: Probability = 0.0
    """The chance that an example skips a branch of the last layer; it rises linearly with depth."""
    layer_groups: Depth | None = None
    """Consecutive layers share their weights, in this many groups (ALBERT uses 1)."""
    kernel: KernelName = "auto"
    """How attention is computed. All kernels give the same result."""

    @property
    def head_width(self) -> int:
        return self.head_dim or self.dim // self.heads

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def dropout_of_weights(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def distinct_layers(self) -> int:
        return self.layer_groups or self.depth

    def block_of(self, layer: int) -> int:
        """Which of the distinct blocks a layer runs."""
        return layer * self.distinct_layers // self.depth

    def cycled(self, parts: Sequence[T]) -> list[T]:
        """One of `parts` for each distinct block."""
        return [parts[index % len(parts)] for index in range(self.distinct_layers)]

    def refuse_conflicts(self, causal: bool, grid: bool) -> None:
        """Raises `OptionError` if these options have no meaning together in such a stack."""
        if self.head_dim is None and self.dim % self.heads:
            message = (
                f"{self.heads} heads do not divide dim {self.dim}. Change one, or set head_dim"
            )
            raise OptionError("heads", message)
        if self.heads % self.key_heads:
            raise OptionError("kv_heads", f"must divide the {self.heads} heads")
        if self.distinct_layers > self.depth:
            raise OptionError("layer_groups", f"cannot exceed the depth of {self.depth}")
        for key in ("attention", "feedforward"):
            if (listed := len(getattr(self, key))) > self.distinct_layers:
                message = f"lists {listed} blocks for {self.distinct_layers} distinct layers"
                raise OptionError(key, f"{message}. Shorten the list, or add layers")
        no_grid = "it needs the rows and columns of image patches"
        flat = self.position.needs_grid and not grid
        _refuse("position", self.position, no_grid if flat else self.position.conflict(self))
        for mixer in self.attention:
            flat = mixer.needs_grid and not grid
            _refuse("attention", mixer, no_grid if flat else mixer.conflict(self, causal))

    @property
    def memory_span(self) -> int:
        """How far back the layers' memories reach together.

        It is 0 unless a longer row is like a short one to them: each layer has a bounded reach,
        and no position is added to the embeddings.
        """
        mixers = [self.cycled(self.attention)[self.block_of(n)] for n in range(self.depth)]
        local = all(isinstance(m, Pattern) and m.reach(True) is not None for m in mixers)
        relative = type(self.position).offsets is Position.offsets
        return sum(mixer.carries for mixer in mixers) if local and relative else 0

    def longest_prefix(self) -> int | None:
        """How many first tokens a causal stack with these options reads in both directions."""
        lengths = (mixer.prefix_length for mixer in self.attention if isinstance(mixer, Pattern))
        return max((length for length in lengths if length is not None), default=None)


def _refuse(key: str, part: Part, reason: str | None) -> None:
    if reason:
        raise OptionError(key, f"'{part.entry().name}' cannot be used here: {reason}")
