from torch import Tensor

from tzoo.blocks.initialization.base import Init


class FanIn(Init):
    """Weights scaled by fan-in. Residual branches start at zero, so each block as the identity."""

    def matrix(self, weight: Tensor, branches: int | None) -> None:
        weight.normal_(std=0 if branches else weight.shape[1] ** -0.5)
