"""Mixup and CutMix, as torchvision defines them, with a draw of its own for each pair of images.

Neighbours in the whole batch are paired, and a pair stays on one device. So the result is the same
however a batch is split, and no image is decoded twice.
"""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat

from tzoo.core.errors import TzooError
from tzoo.data.base import Batch, Data, Needs, Split
from tzoo.data.noise import uniform
from tzoo.models.base import Family
from tzoo.tasks.base import passes_images_on
from tzoo.tasks.supervised import Supervised

_SALT = 0x6D6978  # or the draws would follow the augmentation, which has the same seeds
_DRAWS = ("partners", "blend", "boxes")


class Mixing(Supervised):
    """The base of tasks whose labels can be mixed along with their images."""

    mixup: NonNegativeFloat = 0.0
    """Blends pairs of training images, by a share drawn from Beta(mixup, mixup); DeiT uses 0.8."""
    cutmix: NonNegativeFloat = 0.0
    """Swaps a box between them, with its area drawn alike; DeiT uses 1. With `mixup` too, each
    pair gets one of the two."""

    @property
    def rows_together(self) -> int:
        return 2 if self.mixup or self.cutmix else 1

    def needs(self, model: Family) -> Needs:
        for key in ("mixup", "cutmix"):
            if getattr(self, key) and not model.images:
                raise TzooError(f"task.{key}: only images can be mixed. Remove it.")
        return super().needs(model)

    @passes_images_on
    def batch(
        self, data: Data, split: Split, rows: np.ndarray, seeds: np.ndarray, model: Family
    ) -> Batch:
        batch = super().batch(data, split, rows, seeds, model)
        if self.rows_together == 1 or split is not data.splits.get("train"):
            return batch
        return batch | self._draws(np.asarray(seeds), batch["pixel_values"].shape[-1])

    def _draws(self, seeds: np.ndarray, side: int) -> Batch:
        from scipy.special import betaincinv

        places = np.arange(len(seeds))
        which, share, *centre = uniform(seeds[places & ~1] ^ _SALT, 4)[0].T
        cuts = which < (0.5 if self.mixup and self.cutmix else bool(self.cutmix))
        alpha = np.where(cuts, self.cutmix, self.mixup)
        share = betaincinv(alpha, alpha, share)
        reach = (np.sqrt(1 - share) * side / 2).astype(int) * cuts
        middle = (np.stack(centre, 1) * side).astype(int)
        boxes = np.stack([middle - reach[:, None], middle + reach[:, None]], -1).clip(0, side)
        partners = np.minimum(places ^ 1, len(seeds) - 1)  # an odd one out stays as it is
        draws = partners, np.where(cuts, 1, share).astype(np.float32), boxes
        return dict(zip(_DRAWS, map(torch.from_numpy, draws), strict=True))


def mixed(batch: Batch, classes: int) -> Batch:
    """The batch with its draws applied, on its device. `targets` become each class's share.

    A draw is an image's partner, its own share of the blend, and the box that it takes from its
    partner, as the start and stop of the rows and of the columns.
    """
    if "partners" not in batch:
        return batch
    (partners, blend, boxes), pixels = (batch[key] for key in _DRAWS), batch["pixel_values"]
    line = torch.arange(pixels.shape[-1], device=pixels.device)
    rows, columns = ((line >= boxes[..., :1]) & (line < boxes[..., 1:])).unbind(1)
    own = blend[:, None, None] * ~(rows[:, :, None] & columns[:, None])
    targets = batch["targets"]
    targets = targets if targets.is_floating_point() else F.one_hot(targets, classes).float()
    return {key: value for key, value in batch.items() if key not in _DRAWS} | {
        "pixel_values": pixels.index_select(0, partners).lerp_(pixels, own[:, None].to(pixels)),
        "targets": targets[partners].lerp_(targets, own.mean((1, 2))[:, None].to(targets)),
    }
