"""The options of a stack of blocks."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, PositiveFloat

from tzoo.blocks.feedforward import FeedForward
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.layers.base import Block
from tzoo.blocks.limits import Depth, Heads, Width
from tzoo.blocks.mixer.base import Mixer
from tzoo.blocks.modifiers.base import ATTENTION_POINTS, BRANCH_POINTS, Modifier
from tzoo.blocks.norms import Norm
from tzoo.blocks.parametrization import Parametrization
from tzoo.blocks.positions.base import DEFAULT_MAX_LENGTH, Position
from tzoo.blocks.positions.rotary import Rotary
from tzoo.blocks.projections.base import Projection
from tzoo.core.errors import OptionError, suggest
from tzoo.core.options import Choice, Options, Part, Probability, as_written
from tzoo.ops.attention.dispatch import KernelName

T = TypeVar("T")


def position_field(default: str) -> Any:
    """The option `position`. In Python it is `positions`, since it may hold several."""
    return Field(default, alias="position")


class StackOptions(Options):
    """The options of one stack of layers. A part's `build` gets them through `at_layer`."""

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
    projection: Annotated[Projection, Choice("projection", "standard")] = as_written("standard")
    """How self-attention makes its queries, keys and values, and what it caches."""
    modifiers: Annotated[tuple[Modifier, ...], Choice("modifier", many=True, optional=True)] = (
        as_written([])
    )
    """Changes at named points of each layer, applied in the order of the list."""
    block: Annotated[Block, Choice("block", "standard")] = as_written("standard")
    """How a layer's branches meet the residual stream."""
    positions: Annotated[tuple[Position, ...], Choice("position", "rotary", True)] = position_field(
        "rotary"
    )
    """How the stack learns where tokens are. A list cycles over the layers."""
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
    qk_norm: bool | Literal["full"] = False
    """An RMS norm on each head's queries and keys, or with `full` on all heads' together."""
    qk_norm_eps: PositiveFloat = 1e-6
    """Added to the mean square in that norm."""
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
    parametrization: Annotated[Parametrization, Choice("parametrization", "standard")] = as_written(
        "standard"
    )
    """How first values, learning rates and multipliers follow the model's size."""
    kernel: KernelName = "auto"
    """How attention is computed. All kernels give the same result."""

    @property
    def head_width(self) -> int:
        return self.head_dim or self.dim // self.heads

    @property
    def score_scale(self) -> float:
        return self.attention_scale or self.parametrization.score_scale(self.head_width)

    @property
    def value_width(self) -> int:
        return self.projection.value_width(self.at_layer(0))

    @property
    def position(self) -> Position:
        """The first layer's scheme."""
        return self.positions[0]

    @property
    def distinct_positions(self) -> list[Position]:
        return [it for index, it in enumerate(self.positions) if it not in self.positions[:index]]

    @property
    def bounded(self) -> bool:
        """Whether some part takes no more tokens than the model's `max_length`."""
        parts: list[Position | Mixer | FeedForward]
        parts = [*self.positions, *self.attention, *self.feedforward]
        return any(part.bounded for part in parts)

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

    def at_layer(
        self,
        layer: int,
        causal: bool = False,
        cross: bool = False,
        longest: int = DEFAULT_MAX_LENGTH,
    ) -> LayerOptions:
        """These options as one layer has them, with its entry of each list."""
        index = self.block_of(layer)
        mixer, feedforward, position = (
            parts[index % len(parts)]
            for parts in (self.attention, self.feedforward, self.positions)
        )
        own = {"mixer": mixer, "feedforward_part": feedforward, "position": position}
        return LayerOptions(self, layer=layer, causal=causal, cross=cross, longest=longest, **own)

    def refuse_conflicts(self, causal: bool, grid: bool, cross: bool = False) -> None:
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
        lists = {
            "attention": self.attention,
            "feedforward": self.feedforward,
            "position": self.positions,
        }
        for key, parts in lists.items():
            if len(parts) > self.distinct_layers:
                message = f"lists {len(parts)} blocks for {self.distinct_layers} distinct layers"
                raise OptionError(key, f"{message}. Shorten the list, or add layers")
        period = math.lcm(*map(len, lists.values()))
        for layer in (n for n in range(self.depth) if self.block_of(n) < period):
            _refuse_in_layer(self.at_layer(layer, causal, cross), grid)
        self._refuse_unused_parts(cross)

    def _refuse_unused_parts(self, cross: bool) -> None:
        if self.norm_position != "pre" and not self.block.takes_norm_position:
            _refuse("block", self.block, "it places its own norms; set norm_position: pre")
        if not (self.projection.is_plain or any(it.takes_projection for it in self.attention)):
            _refuse("projection", self.projection, "no layer's attention takes a projection")
        present = {point for point in BRANCH_POINTS if cross or not point.startswith("cross")}
        present.update(*(mixer.points for mixer in self.attention))
        known = *BRANCH_POINTS, *ATTENTION_POINTS
        for modifier in self.modifiers:
            if isinstance(modifier.points, str) or not modifier.points:
                _refuse("modifiers", modifier, "its `points` must be a tuple, such as ('heads',)")
            for point in (point for point in modifier.points if point not in known):
                _refuse("modifiers", modifier, f"no point named '{point}'. {suggest(point, known)}")
            if not present & set(modifier.points):
                _refuse(
                    "modifiers", modifier, f"no layer has the point {' or '.join(modifier.points)}"
                )

    def refuse_unused_rotation(self, stacks: Sequence["StackOptions"]) -> None:
        """Refuses rotary positions that were asked for, if no layer with attention rotates."""
        for stack in stacks:
            layers = zip(stack.cycled(stack.attention), stack.cycled(stack.positions), strict=True)
            if any(mixer.is_attention and isinstance(it, Rotary) for mixer, it in layers):
                return
        in_use = [scheme for stack in stacks for scheme in stack.positions]
        for scheme in (it for options in (self, *stacks) for it in options._asked_positions()):
            if isinstance(scheme, Rotary) and scheme in in_use:
                reason = "no layer with attention gets its angles; use position: none"
                _refuse("position", scheme, reason)

    def _asked_positions(self) -> list[Position]:
        """A dump writes the default out with all of its options, which asks for nothing."""
        if "positions" not in self.model_fields_set:
            return []
        dumped = Rotary().model_dump()
        return [
            it
            for it in self.positions
            if not (type(it) is Rotary and it.model_dump(exclude_unset=True) == dumped)
        ]

    @property
    def memory_span(self) -> int:
        """How far back the layers' memories reach together.

        It is 0 unless a longer row is like a short one to them: each layer has a bounded reach,
        and no position is added to the embeddings.
        """
        mixers = [self.at_layer(layer).mixer for layer in range(self.depth)]
        local = all(
            it.attention_mask and it.attention_mask.reach(True) is not None for it in mixers
        )
        relative = not any(position.adds_offsets for position in self.positions)
        return sum(mixer.carries for mixer in mixers) if local and relative else 0

    def longest_prefix(self) -> int | None:
        """How many first tokens a causal stack with these options reads in both directions."""
        lengths = (it.attention_mask.prefix_length for it in self.attention if it.attention_mask)
        return max((length for length in lengths if length is not None), default=None)


def _refuse_in_layer(layer: LayerOptions, grid: bool) -> None:
    for key, part in (("position", layer.position), ("attention", layer.mixer)):
        if part.needs_grid and not grid:
            _refuse(key, part, "it needs the rows and columns of image patches")
    _refuse("position", layer.position, layer.position.conflict(layer))
    _refuse("attention", layer.mixer, layer.mixer.conflict(layer, layer.causal))
    _refuse("feedforward", layer.feedforward_part, layer.feedforward_part.conflict(layer))
    for key, part in (("projection", layer.projection), ("block", layer.block)):
        _refuse(key, part, part.conflict(layer))
    for modifier in layer.modifiers:
        _refuse("modifiers", modifier, modifier.conflict(layer))


def _refuse(key: str, part: Part, reason: str | None) -> None:
    if reason:
        raise OptionError(key, f"'{part.entry().name}' cannot be used here: {reason}")
