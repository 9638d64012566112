from typing import Any, ClassVar

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from tzoo.blocks.limits import Width
from tzoo.blocks.parametrization.base import Fill, Parametrization, Update
from tzoo.blocks.roles import Role

_SAMPLE_SIZE = 2**16  # values, which measure an initialization's spread to 0.3%


class MuP(Parametrization):
    """The best learning rate stays the same as a model grows (Yang et al., 2022).

    Depth is scaled as in CompleteP (Dey et al., 2025). Each matrix is scaled by its own fan-in
    (Yang, Simon and Bernstein, 2023), so no block needs a rule of its own. Keep the base sizes
    the same for all the models that share a rate.
    """

    transfers_rates: ClassVar[bool] = True

    base_dim: Width = 256
    """A matrix with this many inputs has the first values of `init` and the optimizer's rate."""
    base_head_dim: Width = 64
    """A head of this width scales its scores as usual."""
    base_depth: PositiveFloat = 1
    """Each branch is multiplied by this, over the depth."""

    def score_scale(self, head_width: int) -> float:
        return self.base_head_dim**0.5 / head_width

    def branch_scale(self, depth: int) -> float:
        return self.base_depth / depth

    def embedding_scale(self, width: int) -> float:
        return self.base_dim**0.5

    def readout_scale(self, width: int) -> float:
        return self.base_dim / width

    def draw(self, fill: Fill, weight: Tensor, branches: int | None, by_fan_in: bool) -> None:
        # An `init` may follow the size in any way, so its spread is measured at the base size.
        side, branches = self.base_dim, branches and max(round(2 * self.base_depth), 1)
        fill(weight, branches)
        samples = weight.new_empty(-(-_SAMPLE_SIZE // side**2), side, side, dtype=torch.float32)
        for sample in samples:
            fill(sample, branches)
        wanted = _rms(samples) * ((side / weight.shape[-1]) ** 0.5 if by_fan_in else 1)
        weight.mul_(wanted / _rms(weight).clamp(min=1e-30))

    def rate_factor(self, module: nn.Module, weight: Tensor, role: Role, update: Update) -> float:
        if update == "muon":
            # Muon scales a tall matrix's update by the root of its aspect; a wide one needs it too.
            rows = max(getattr(module, "sections", None) or [weight.shape[-2]])
            return min(rows / weight.shape[-1], 1) ** 0.5
        convolves = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)
        if role in ("embedding", "other") and not (convolves or isinstance(module, nn.Linear)):
            return 1.0  # a table, of which each token reads one row
        factor = self.base_dim / (weight.shape[1:].numel() if convolves else weight.shape[-1])
        # Pixels and the taps of a convolution are few at any width, and need no larger steps.
        reads_few = role == "embedding" or (convolves and weight.shape[1] == 1)
        return min(factor, 1) if reads_few else factor

    def gradient_scale(self, width: int, depth: int) -> float:
        return self.readout_scale(width) * self.branch_scale(depth)

    def at_depth(self, old: int, new: int) -> dict[str, Any]:
        return {"base_depth": self.base_depth * new / old}


def _rms(values: Tensor) -> Tensor:
    return values.float().square().mean().sqrt()
