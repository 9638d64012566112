"""Vision Transformers."""

import math
from dataclasses import replace
from typing import Annotated, ClassVar, Unpack

import torch
from einops import rearrange
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from tzoo.blocks.context import AuxLoss
from tzoo.blocks.dropout import Dropout
from tzoo.blocks.heads import HeadSizes
from tzoo.blocks.limits import ImageSide, Width
from tzoo.blocks.options import position_field
from tzoo.blocks.positions.base import Position, PositionEncoder
from tzoo.blocks.seeding import seeded
from tzoo.blocks.stack import Stack
from tzoo.blocks.stems import Stem
from tzoo.core.errors import OptionError, TzooError
from tzoo.core.options import Choice, as_written
from tzoo.models.base import Family, Interface, Model, ReadOut
from tzoo.ops.host import is_on_host, on_host, upload
from tzoo.ops.tokens import Tokens, readable

SMALLEST_PATCH = 4
_PATCHES_A_SIDE = 14  # as in ViT-B/16 at 224 pixels


class Vit(Family):
    """Reads an image as a sequence of patches (Dosovitskiy et al., 2021)."""

    interface: ClassVar[Interface] = "vit"
    images: ClassVar[bool] = True

    positions: Annotated[tuple[Position, ...], Choice("position", "learned", True)] = (
        position_field("learned")
    )
    """How the stack learns where patches are. A one-dimensional scheme counts row by row."""
    image_size: ImageSide | tuple[ImageSide, ImageSide] | None = None
    """The side of the image, or its height and width. The data sets it."""
    patch: ImageSide | None = Field(None, alias="patch_size")
    """The side of a patch. If unset it follows the image: 4 at 32 pixels, 16 at 224."""
    channels: Width | None = None
    """Colour channels, 3 if unset. The data sets it."""
    stem: Annotated[Stem, Choice("stem", "patch")] = as_written("patch")
    """What turns pixels into patch vectors."""
    cls_token: bool | None = None
    """A global token comes before the patches; if unset, unless the head does without."""
    registers: Annotated[int, Field(ge=0, le=4096)] = 0
    """Global tokens that only serve as scratch space, and give no output (Darcet et al., 2024)."""
    embedding_norm: bool = False
    """A norm before the first layer, as in CLIP."""

    @property
    def has_cls(self) -> bool:
        default = self.head.reads_first_token or self.head.predicts in ("states", "pixels")
        return default if self.cls_token is None else self.cls_token

    @property
    def image_shape(self) -> tuple[int, int]:
        if self.image_size is None:
            raise TzooError("image_size: a model built without data needs it. Set it.")
        return (self.image_size,) * 2 if isinstance(self.image_size, int) else self.image_size

    @property
    def patch_size(self) -> int:
        return self.patch or SMALLEST_PATCH

    @property
    def grid(self) -> tuple[int, int]:
        height, width = self.image_shape
        return height // self.patch_size, width // self.patch_size

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    def check_stacks(self) -> None:
        super().check_stacks()
        if self.patch is None and self.image_size:
            # Written into the options, so that a stored model keeps it at another image size.
            vars(self)["patch"] = self._suitable_patch()
        if self.image_size and any(side % self.patch_size for side in self.image_shape):
            raise OptionError("patch_size", f"must divide the image size, {self.image_size}")
        if self.patch and (reason := self.stem.conflict(self.channels or 3, self.patch)):
            raise OptionError("stem", f"'{self.stem.entry().name}' cannot be used here: {reason}")
        if self.head.reads_first_token and not self.has_cls:
            raise OptionError("cls_token", "the head reads it. Keep it, or pool by `mean`")
        bounded = [it.bounded for it in self.attention] + [it.bounded for it in self.feedforward]
        if self.registers and any(bounded):
            raise OptionError("registers", "a layer takes a fixed number of tokens. Remove them")

    def refuse_hidden_patches(self) -> None:
        """Raises if a layer cannot do with only some of the patches."""
        on_grid = [it for it in self.attention if it.needs_grid and not it.attention_mask]
        mixers = [it for it in self.attention if it.bounded]
        for part in (*on_grid, *mixers, *(it for it in self.feedforward if it.bounded)):
            needs = "the whole grid of patches" if on_grid else "a fixed place for each token"
            raise TzooError(
                f"model.{part.kind}: '{part.entry().name}' needs {needs}, so it cannot read only "
                "the visible patches. Pretrain with another."
            )

    def _suitable_patch(self) -> int:
        """The divisor of both sides that is nearest to a power of two giving 14 patches a side."""
        side, common = math.sqrt(math.prod(self.image_shape)), math.gcd(*self.image_shape)
        ideal = max(2 ** round(math.log2(side / _PATCHES_A_SIDE)), SMALLEST_PATCH)
        near = [n for n in range(ideal // 4, 4 * ideal + 1) if common % n == 0]
        if not near:
            raise OptionError(
                "patch_size",
                f"no patch of about {ideal} pixels divides the image size, {self.image_size}. "
                f"Make each side a multiple of {ideal}, or set patch_size",
            )
        channels = self.channels or 3
        return min(
            near, key=lambda n: (bool(self.stem.conflict(channels, n)), max(n / ideal, ideal / n))
        )

    def assemble(self) -> "VitModel":
        return VitModel(self)


class VitModel(Model):
    options: Vit

    def __init__(self, options: Vit) -> None:
        super().__init__(options)
        length = options.patches + options.has_cls
        with seeded("stem"):
            self.stem = options.stem.build(options.channels or 3, options.patch_size, options.dim)
        self.cls = nn.Embedding(1, options.dim) if options.has_cls else None
        self.registers = nn.Embedding(options.registers, options.dim) if options.registers else None
        self.norm = (
            options.norm.build(options.dim, options.bias) if options.embedding_norm else None
        )
        self.dropout = Dropout(options.dropout)
        self.stack = Stack(
            options, PositionEncoder(options, False, options.dim, length, options.grid)
        )
        with seeded("head"):
            self.head = options.head.build(HeadSizes(options, False, options.num_classes))

    def forward(
        self,
        pixel_values: Tensor,
        *,
        visible: Tensor | None = None,
        aux_losses: list[AuxLoss] | None = None,
        **read_out: Unpack[ReadOut],
    ) -> Tensor:
        """`visible`, (batch, count), lists in rising order the only patches that are to be read."""
        grid, first = self._grid_of(pixel_values), int(self.options.has_cls)

        def locate(leading: int) -> Tokens:
            tokens = _locate(*grid, leading, pixel_values.device)
            return tokens if visible is None else tokens.subset(_after(leading, visible))

        if visible is not None:
            self._check_visible(visible, len(pixel_values), math.prod(grid))
            pixel_values = _blanked(pixel_values, visible, grid)
        tokens = locate(first)
        dtype = next(it.dtype for it in self.parameters() if it.is_floating_point())
        x = self.stem(pixel_values.to(dtype)).to(dtype)  # the residual stream is not autocast
        if visible is not None:
            x = x.gather(1, visible[..., None].expand(-1, -1, x.shape[-1]))
        if self.cls:
            x = torch.cat([self.cls.weight.expand(x.shape[0], 1, -1), x], 1)
        x = self.stack.position(x, tokens)
        count = self.options.registers
        if self.registers:  # they come between the CLS token and the patches, and get no offsets
            x = _inserted(x, first, self.registers.weight.expand(x.shape[0], -1, -1))
        x = self.dropout(self.norm(x) if self.norm else x)

        def run_stack(read: Tensor | None = None) -> Tensor:
            if not count:
                return self.stack(x, tokens, aux_losses=aux_losses, read=read)
            if read is not None:
                read = _inserted(read, first, read.new_zeros(read.shape[0], count))
            hidden = self.stack(x, locate(first + count), aux_losses=aux_losses, read=read)
            return torch.cat([hidden[:, :first], hidden[:, first + count :]], 1)

        return self.read_out(run_stack, tokens, **read_out)

    def _check_visible(self, visible: Tensor, batch: int, patches: int) -> None:
        self.options.refuse_hidden_patches()
        fits = visible.dtype == torch.long and visible.ndim == 2 and len(visible) == batch
        if fits and readable(visible) and is_on_host(visible):
            bounded = F.pad(F.pad(on_host(visible), (1, 0), value=-1), (0, 1), value=patches)
            fits = visible.shape[1] > 0 and bool((bounded.diff() > 0).all())
        if not fits:
            raise TzooError(
                f"visible: expected for each of the {batch} images equally many indices of "
                f"patches, as int64, rising and below {patches}."
            )

    def _grid_of(self, pixels: Tensor) -> tuple[int, int]:
        options, size = self.options, self.options.patch_size
        shape = tuple(pixels.shape)
        fits = len(shape) == 4 and shape[1] == (options.channels or 3)
        if options.bounded:
            fits = fits and shape[2:] == options.image_shape
        else:
            fits = fits and not (shape[2] % size or shape[3] % size)
        if not (fits and pixels.is_floating_point()):
            raise TzooError(
                f"pixel_values are {pixels.dtype} of shape {shape}; expected floats of shape "
                f"{('batch', options.channels or 3, *options.image_shape)}. Use model.preprocess, "
                "or load the model with another image_size."
            )
        return shape[2] // size, shape[3] // size


def _locate(rows: int, columns: int, leading: int, device: torch.device) -> Tokens:
    """The patches, after `leading` global tokens, which take the first patch's coordinates."""

    def on_grid(run: Tokens) -> Tokens:
        patch = (run.position - int(leading)).clamp(min=0)
        tokens = run.marked(row=patch // columns, column=patch % columns)
        return tokens.with_global(run.position < leading) if leading else tokens

    run = Tokens.run(rows * columns + leading, device)
    return replace(run.through_host(on_grid), layout=(run.layout, columns, leading))


def _after(leading: int, patches: Tensor) -> Tensor:
    """The places of `leading` global tokens and of these patches, worked out on the host."""
    known = on_host(patches) if readable(patches) and is_on_host(patches) else patches
    first = torch.arange(leading, device=known.device).expand(known.shape[0], -1)
    return upload(torch.cat([first, known + leading], 1), patches.device)


def _blanked(pixels: Tensor, visible: Tensor, grid: tuple[int, int]) -> Tensor:
    """With zeros for the other patches, since a convolutional stem reads past a patch's border."""
    shown = visible.new_zeros(visible.shape[0], math.prod(grid), dtype=torch.bool)
    shown = shown.scatter(1, visible, True).view(-1, 1, grid[0], 1, grid[1], 1)
    patches = rearrange(pixels, "b c (h y) (w x) -> b c h y w x", h=grid[0], w=grid[1])
    return patches.where(shown, 0).reshape(pixels.shape)


def _inserted(x: Tensor, place: int, new: Tensor) -> Tensor:
    return torch.cat([x[:, :place], new, x[:, place:]], 1)
