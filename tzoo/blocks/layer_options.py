"""What a part's `build(stack)` is given."""

from typing import Any

from tzoo.blocks.norms.base import Norm


class LayerOptions:
    """The model's options, as one layer has them. Any option can be read, not only those below."""

    layer: int
    """The layer's index, from 0. Of layers that share their weights, the first."""
    causal: bool
    cross: bool
    """The layer also attends to an encoder's output."""
    mixer: Any
    """This layer's entry of `attention`."""
    feedforward_part: Any
    """This layer's entry of `feedforward`."""
    position: Any
    """This layer's position scheme."""

    longest: int
    """The model's `max_length`, which is 1,024 if unset, or the tokens of an image."""

    dim: int
    depth: int
    heads: int
    key_heads: int
    head_width: int
    """The width of each head's queries and keys."""
    value_width: int
    score_scale: float
    """What attention multiplies its scores by."""
    bias: bool
    dropout: float
    norm: Norm

    def __init__(self, options: object, **own: Any) -> None:
        vars(self).update(own, _options=options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # copying and unpickling ask before `_options` is there
            raise AttributeError(name)
        return getattr(self._options, name)
