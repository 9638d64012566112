"""CLIP-style models: a tower for images and one for texts, which meet in one space."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, ValidationError
from torch import Tensor, nn
from torch.nn import functional as F

from tzoo.blocks.context import AuxLoss
from tzoo.blocks.limits import Count, ImageSide, Width
from tzoo.blocks.options import StackOptions, position_field
from tzoo.blocks.positions.base import Position
from tzoo.blocks.seeding import seeded
from tzoo.core import registry
from tzoo.core.documents import merge
from tzoo.core.errors import OptionError, TzooError
from tzoo.core.options import Choice, Part, first_fault
from tzoo.models.base import Family, Interface, Model
from tzoo.models.text import TextFamily
from tzoo.models.vit import Vit

COLDEST = 0.01  # CLIP's bound on the temperature, which keeps training stable
_TOWERS = {"image": ("vit",), "text": ("encoder", "decoder")}
_SIZES = {"image": ("image_size", "channels"), "text": ("vocab_size", "max_length")}


class DualEncoder(Family):
    """Scores images against texts by the cosine of their embeddings (Radford et al., 2021).

    The options of the stack and `init` hold for both towers, unless a tower sets its own.
    """

    interface: ClassVar[Interface] = "dual_encoder"
    images: ClassVar[bool] = True

    positions: Annotated[tuple[Position, ...], Choice("position", "learned", True)] = (
        position_field("learned")
    )
    """How the stacks learn where tokens and patches are."""
    image: dict[str, Any] | str = Field(default_factory=dict)
    """The image tower: options of a `vit`, or a preset of one. `head.pooling` says what is read."""
    text: dict[str, Any] | str = Field(default_factory=dict)
    """The text tower: options of an `encoder`, or with `type` of a `decoder` or a preset."""
    shared_dim: Width | None = None
    """The width of the embeddings that are compared; `dim` if unset."""
    temperature: Annotated[float, Field(ge=COLDEST)] = 0.07
    """Divides the cosines. It starts here and is learned, down to 0.01."""
    vocab_size: Count | None = None
    """Token ids run below this. The tokenizer sets it."""
    max_length: Count | None = None
    """Rows of the text tower's learned position table, 1,024 if unset."""
    image_size: ImageSide | tuple[ImageSide, ImageSide] | None = None
    """The side of the image, or its height and width. The data sets it."""
    channels: Width | None = None
    """Colour channels, 3 if unset. The data sets it."""

    @property
    def image_tower(self) -> Vit:
        return self._tower("image")

    @property
    def text_tower(self) -> TextFamily:
        return self._tower("text")

    @property
    def stacks(self) -> tuple[StackOptions, ...]:
        return self.image_tower, self.text_tower

    @property
    def length_limit(self) -> int | None:
        return self.text_tower.length_limit

    @property
    def patch_size(self) -> int:
        return self.image_tower.patch_size

    @property
    def image_shape(self) -> tuple[int, int]:
        return self.image_tower.image_shape

    def check_stacks(self) -> None:
        if self.num_classes or self.head.predicts != "states":
            key = "num_classes" if self.num_classes else "head"
            raise OptionError(key, "a dual encoder has no head: texts name its classes. Remove it")
        for side in _TOWERS:
            own = getattr(self, side)
            try:
                tower = self._tower(side)
            except ValidationError as error:
                path, message = first_fault(error, self._document(side))
                shared = bool(path) and path[0] in self.model_dump() and path[0] not in own
                raise OptionError(".".join(map(str, [side, *path][shared:])), message) from None
            except ValueError as error:
                raise OptionError(side, str(error)) from None
            if tower.head.predicts != "classes" or "num_classes" in own:
                message = "a tower ends in a `classifier` of width shared_dim. Set its pooling only"
                raise OptionError(side, message)
        if self.image_tower.patch:
            # Written into the options, so that a stored model keeps it at another image size.
            own = {"type": self.image} if isinstance(self.image, str) else self.image
            vars(self)["image"] = {**own, "patch_size": self.patch_size}

    def parts(self) -> Iterator[Part]:
        yield from super().parts()
        for tower in self.stacks:
            yield from tower.parts()

    def assemble(self) -> "DualEncoderModel":
        return DualEncoderModel(self)

    def initialize(self, model: Model) -> None:
        """Each tower has applied its own `init`."""

    def _document(self, side: str) -> dict[str, Any]:
        own = Choice("model", _TOWERS[side][0]).expand(merge({}, getattr(self, side)))
        if (
            getattr(registry.entries("model")[own["type"]].load(), "interface", None)
            not in _TOWERS[side]
        ):
            raise ValueError(f"this tower must be of type {' or '.join(_TOWERS[side])}")
        shared = self.model_dump(mode="json", include={*StackOptions.model_fields, "init"})
        sizes = {key: size for key in _SIZES[side] if (size := getattr(self, key))}
        projection = {"head": {"type": "classifier", "bias": False, "dropout": 0}}
        width = {"num_classes": self.shared_dim or self.dim}
        return merge(shared | projection, own) | sizes | width

    def _tower(self, side: str) -> Any:
        return Choice("model").choose(self._document(side))


class DualEncoderModel(Model):
    options: DualEncoder

    def __init__(self, options: DualEncoder) -> None:
        super().__init__(options)
        with seeded("image"):
            self.image = options.image_tower.build()
        with seeded("text"):
            self.text = options.text_tower.build()
        # With an axis, since FSDP shards no scalar.
        self.log_scale = nn.Parameter(torch.full((1,), -math.log(options.temperature)))
        self.head = None

    def points(self) -> Iterator[str]:
        yield "logits"  # the contrastive loss forms them, since they span devices

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        *,
        factors: bool = False,
        aux_losses: list[AuxLoss] | None = None,
        **layout: Any,
    ) -> Any:
        """Logits of shape (images, texts); given only one of the two, its unit embeddings.

        `factors=True` gives the two matrices whose product the logits are: the images' embeddings
        over the temperature, and the texts'. Further keywords go to the text tower.
        """
        if (input_ids is None or pixel_values is None) and (factors or input_ids is pixel_values):
            raise TzooError(f"pass input_ids {'and' if factors else 'or'} pixel_values.")
        if pixel_values is not None:
            images = _unit(self.image(pixel_values, aux_losses=aux_losses))
            if input_ids is None:
                return images
        texts = _unit(self.text(input_ids, attention_mask, aux_losses=aux_losses, **layout))
        if pixel_values is None:
            return texts
        images = images * self.scale
        return (images, texts) if factors else cosines(images, texts)

    @property
    def scale(self) -> Tensor:
        """One over the temperature."""
        wide = self.log_scale.to(torch.promote_types(self.log_scale.dtype, torch.float32))
        # A straight-through clamp. A plain one has no gradient, so the value would stay stuck.
        return (wide - (wide.detach() + math.log(COLDEST)).relu()).exp()


def cosines(rows: Tensor, columns: Tensor) -> Tensor:
    """Multiplies outside autocast, since the temperature magnifies rounding up to 100 times."""
    with torch.autocast("cpu" if rows.is_meta else rows.device.type, enabled=False):
        return rows @ columns.T


def _unit(embeddings: Tensor) -> Tensor:
    wide = torch.promote_types(embeddings.dtype, torch.float32)
    return F.normalize(embeddings.to(wide), dim=-1)
