"""The parts through which a registered plain module serves as one of each kind."""

from typing import Any, ClassVar

from torch import nn

from tzoo.blocks.declarations import overrides
from tzoo.blocks.feedforward import FeedForward
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.mixer import Mixer
from tzoo.blocks.norms import Norm
from tzoo.blocks.options import StackOptions
from tzoo.blocks.plain import as_feedforward, as_mixer
from tzoo.blocks.positions.base import Position
from tzoo.blocks.stems import Stem
from tzoo.core.plain import Plain, unwrapped

# Each fact that a constructor may ask for, and the option of the layer that holds it.
_OF_LAYER = {name: name for name in ("dim", "heads", "causal", "layer", "depth", "bias", "dropout")}
_OF_LAYER |= {"kv_heads": "key_heads", "head_dim": "head_width", "max_length": "longest"}


class _InLayer(Plain):
    """What a plain mixer and a plain feed-forward say of themselves."""

    @property
    def bounded(self) -> bool:
        return self.takes("max_length")

    def conflict(self, stack: LayerOptions, causal: bool = False) -> str | None:
        encoders_only = getattr(unwrapped(self.code()), "encoders_only", False)
        return "it reads in both directions" if encoders_only and stack.causal else None


class PlainMixer(_InLayer, Mixer):
    provides: ClassVar[tuple[str, ...]] = tuple(_OF_LAYER)

    @property
    def subquadratic(self) -> bool:
        return False

    @property
    def misses_positions(self) -> bool:
        return self.takes("heads")

    def build(self, stack: LayerOptions) -> nn.Module:
        return as_mixer(self.construct(**_facts(stack)), stack)


class PlainFeedForward(_InLayer, FeedForward):
    provides: ClassVar[tuple[str, ...]] = tuple(it for it in _OF_LAYER if "head" not in it)

    def build(self, stack: LayerOptions) -> nn.Module:
        return as_feedforward(self.construct(**_facts(stack)), stack)


class PlainNorm(Plain, Norm):
    provides: ClassVar[tuple[str, ...]] = ("dim", "bias")

    def build(self, dim: int, bias: bool) -> nn.Module:
        return self.construct(dim=dim, bias=bias)


class PlainStem(Plain, Stem):
    provides: ClassVar[tuple[str, ...]] = ("dim", "channels", "patch_size")

    def build(self, channels: int, patch_size: int, dim: int) -> nn.Module:
        return self.construct(channels=channels, patch_size=patch_size, dim=dim)


def unread_positions(stack: StackOptions) -> str | None:
    """Says so if a plain attention misses the positions that a built-in one would get."""
    for layer in map(stack.at_layer, range(stack.depth)):
        mixer, scheme = layer.mixer, layer.position
        acts_inside = scheme.biases_scores or overrides(scheme, Position, "angles")
        if acts_inside and mixer.misses_positions:
            return (
                f"'{mixer.entry().name}' is a plain module, which {scheme.entry().name} positions "
                "do not reach. Compare it with built-in attention under position: learned, or "
                "set position: none if it has positions of its own."
            )
    return None


def _facts(stack: LayerOptions) -> dict[str, Any]:
    return {fact: getattr(stack, option) for fact, option in _OF_LAYER.items()}
