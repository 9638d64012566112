"""Random changes to a batch of training images, each drawn from its own seed."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from tzoo.core.options import Options
from tzoo.data.noise import uniform
from tzoo.ops.host import upload

Share = Annotated[float, Field(ge=0, le=1)]


class Augment(Options):
    """Shifts, mirrors and erases. What is uncovered or erased is black."""

    shift: Annotated[float, Field(ge=0, le=0.5)] = 0
    """Moves an image by up to this share of its side, each way: 0.125 is 4 pixels in 32."""
    flip: bool = False
    """Mirrors half of the images, left to right."""
    erase: Share = 0
    """The share of images that lose a square of half their side (Cutout)."""

    def __call__(self, pixels: Tensor, seeds: np.ndarray) -> Tensor:
        """Takes and gives shape (batch, channels, side, side). Only the draws are on the host."""
        side, device = pixels.shape[-1], pixels.device
        down, right, flipped, erased, *centre = uniform(seeds, 6)[0].T

        def there(values: np.ndarray) -> Tensor:
            return upload(torch.from_numpy(values), device)

        if reach := round(self.shift * side):
            top, left = (there((draw * (2 * reach + 1)).astype(int)) for draw in (down, right))
            crops = F.pad(pixels, [reach] * 4).unfold(2, side, 1).unfold(3, side, 1)
            pixels = crops[torch.arange(len(pixels), device=device), :, top, left]
        if self.flip:
            chosen = there(np.flatnonzero(flipped < 0.5))
            pixels = pixels.index_put((chosen,), pixels.index_select(0, chosen).flip(-1))
        if self.erase:
            rows, columns = (abs(np.arange(side) - side * at[:, None]) < side / 4 for at in centre)
            rows &= (erased < self.erase)[:, None]
            pixels = pixels * ~(there(rows)[:, None, :, None] & there(columns)[:, None, None])
        return pixels
