"""Which weights of a model are held in int8, and the swap to and fro."""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from tzoo.blocks.embeddings import TokenEmbedding
from tzoo.blocks.heads import VocabularyReadout
from tzoo.blocks.linear import Linear
from tzoo.blocks.positions.base import PositionEncoder
from tzoo.blocks.stack import Stack
from tzoo.core.errors import TzooError
from tzoo.ops.int8 import Int8Weight

M = TypeVar("M", bound=nn.Module)

_TABLES = ("table", "output")


def to_int8(model: M) -> M:
    """In place. A weight that several modules share stays shared."""
    made: dict[nn.Parameter, Int8Weight] = {}
    for name, module, table in list(_holders(model)):
        weight = module.weight
        if not (weight.is_meta or weight.sum().isfinite() or weight.isfinite().all()):
            raise TzooError(f"{name}.weight: is not finite, so it cannot be quantized.")
        if weight not in made:
            made[weight] = Int8Weight.of(weight, table).train(module.training)
        del module.weight
        module.weight = made[weight]
    for stack in (module for module in model.modules() if isinstance(module, Stack)):
        stack.skips_padding = True  # sentences in a batch are often half padding
    return model


def to_float(model: M) -> M:
    """In place. The weights keep their rounding errors."""
    for module in list(model.modules()):
        if isinstance(weight := getattr(module, "weight", None), Int8Weight):
            del module.weight
            module.weight = nn.Parameter(weight[:])
    return model


def _holders(model: nn.Module) -> Iterator[tuple[str, Any, bool]]:
    """Each module whose weight is rounded, and whether that weight is a table."""
    for path, parent in model.named_modules():
        for name, module in parent.named_children():
            if not isinstance(getattr(module, "weight", None), nn.Parameter):
                continue
            place = f"{path}.{name}".removeprefix(".")
            if isinstance(parent, TokenEmbedding | VocabularyReadout) and name in _TABLES:
                yield place, module, True
            elif isinstance(parent, PositionEncoder) and isinstance(module, nn.Embedding):
                if not parent.scheme.biases_scores:  # such a table is tiny, and read by entry
                    yield place, module, True
            elif name in getattr(parent, "keeps_float", ()):
                continue
            elif isinstance(module, Linear) or type(module) in (nn.Linear, nn.Conv2d):
                yield place, module, False
