"""The masked autoencoder's objective."""

from functools import partial
from typing import Annotated, Any, Self, cast

import numpy as np
import torch
from einops import rearrange
from pydantic import Field, model_validator
from torch import Tensor

from tzoo.blocks import trial
from tzoo.blocks.context import AuxLoss
from tzoo.blocks.stack import Stack
from tzoo.core.errors import OptionError, TzooError
from tzoo.data.base import Batch, Data, Needs, Split
from tzoo.data.noise import uniform
from tzoo.models.base import Family, Model
from tzoo.models.vit import Vit
from tzoo.tasks.base import Metrics, Record, Task, by_row, default_metrics, passes_images_on
from tzoo.tasks.supervised import image_needs
from tzoo.tasks.token_prediction import noise_seeds

_SALT = 0x6D61736B  # or the mask would follow the augmentation, which has the same seeds
_EPSILON = 1e-6


class MaskedImage(Task):
    """Draw the hidden patches of an image from the others (He et al., 2022).

    The model's layers read only the visible patches. The loss is the mean squared error of the
    hidden ones. A held-out image has the same mask in every run.
    """

    families = ("vit",)
    head = "pixels"
    keeps = ("loss", "count", "blank_loss")

    rate: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """The share of each image's patches that are hidden and scored; at least one stays visible."""
    normalize: bool = True
    """Each patch is to be drawn with its own mean and deviation taken out."""
    metrics: Metrics = default_metrics("loss")
    """What evaluation reports; the first is the main one."""

    @model_validator(mode="after")
    def _refuse_perplexity(self) -> Self:
        if any(metric.entry().name == "perplexity" for metric in self.metrics):
            raise OptionError("metrics", "'perplexity' does not apply to pixels. Remove it.")
        return self

    def needs(self, model: Family) -> Needs:
        return image_needs(Needs("images"), model)

    def model_options(self, data: Data, model: Family) -> dict[str, Any]:
        return super().model_options(data, model) | {"num_classes": None}

    def check(self, model: Model) -> None:
        options = cast(Vit, model.options)
        if options.patches < 2:
            raise TzooError("model.patch_size: the image is one patch, so none can be hidden.")
        if self.normalize and options.patch_size == options.channels == 1:
            raise TzooError("task.normalize: a patch is one value. Set it to false.")
        if model.predicts != "pixels":
            raise TzooError(
                f"model.head: '{options.head.entry().name}' draws no pixels. Remove it, or give "
                "its class `predicts = 'pixels'`."
            )
        options.refuse_hidden_patches()
        if options.users_parts:
            _try_users_modules(model, self._seen(options))

    def target_settings(self, model: Family) -> tuple[Any, ...]:
        vit = cast(Vit, model)
        return vit.image_shape, vit.channels, vit.patch_size, self._seen(vit), self.normalize

    @passes_images_on
    def batch(
        self, data: Data, split: Split, rows: np.ndarray, seeds: np.ndarray, model: Family
    ) -> Batch:
        vit = cast(Vit, model)
        noise = uniform(noise_seeds(data, split, rows, seeds) ^ _SALT, vit.patches)[0]
        order, seen = noise.argsort(), self._seen(vit)
        return {
            "pixel_values": split.batch(rows, seeds)["pixel_values"],
            "visible": torch.from_numpy(np.sort(order[:, :seen])),
            "hidden": torch.from_numpy(np.sort(order[:, seen:])),
        }

    def count(self, batch: Batch) -> int:
        return batch["hidden"].numel()

    def loss(self, model: Model, batch: Batch, aux_losses: list[AuxLoss] | None) -> Tensor:
        drawn, wanted = self._hidden_patches(model, batch, aux_losses)
        return (drawn - wanted).square().mean(-1).sum()

    def records(
        self, model: Model, batch: Batch, split: Split, rows: np.ndarray, final: bool
    ) -> list[Record]:
        drawn, wanted = self._hidden_patches(model, batch)
        loss, blank = (
            error.detach().square().mean(-1).cpu().double().sum(1)
            for error in (drawn - wanted, wanted)
        )
        return by_row(loss=loss, count=[wanted.shape[1]] * len(wanted), blank_loss=blank)

    def _seen(self, model: Vit) -> int:
        return min(max(int(model.patches * (1 - self.rate)), 1), model.patches - 1)

    def _hidden_patches(
        self, model: Model, batch: Batch, aux_losses: list[AuxLoss] | None = None
    ) -> tuple[Tensor, Tensor]:
        """As the model draws them, and as they are: (batch, hidden patches, values)."""
        pixels, side = batch["pixel_values"], cast(Vit, model.options).patch_size
        drawn = model(pixels, visible=batch["visible"], aux_losses=aux_losses)
        wanted = rearrange(pixels, "b c (h y) (w x) -> b (h w) (y x c)", y=side, x=side)
        hidden = batch["hidden"][..., None].expand(-1, -1, wanted.shape[-1])
        exact = torch.promote_types(drawn.dtype, torch.float32)
        drawn, wanted = (each.gather(1, hidden).to(exact) for each in (drawn, wanted))
        if self.normalize:
            wanted = wanted - wanted.mean(-1, keepdim=True)
            variance = wanted.square().sum(-1, keepdim=True) / (wanted.shape[-1] - 1)
            wanted = wanted * (variance + _EPSILON).rsqrt()
        return drawn, wanted


def _try_users_modules(model: Model, seen: int) -> None:
    """Names a module that takes a whole image, but not a part of one. No values are computed."""
    options = cast(Vit, model.options)
    blocks = cast(Stack, model.get_submodule("stack")).blocks
    layers = {options.block_of(n): options.at_layer(n) for n in range(options.depth)}
    watched = [it for n, layer in layers.items() for it in trial.users_modules(blocks[n], layer)]
    pixels = torch.empty(1, options.channels or 3, *options.image_shape, device="meta")
    visible = torch.arange(seen, device="meta")[None]
    found = trial.failure(watched, partial(model, pixels, visible=visible))
    if found and not trial.failure(watched, partial(model, pixels)):
        module, _, error = found
        raise TzooError(
            f"model: {module} cannot read only the {seen} visible patches "
            f"({type(error).__name__}: {' '.join(str(error).split())[:200]}). "
            "Make it take any number of tokens, or pretrain with another."
        )
