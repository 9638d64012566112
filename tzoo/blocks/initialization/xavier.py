from torch import Tensor, nn

from tzoo.blocks.initialization.base import Init


class Xavier(Init):
    """Uniform weights scaled by fan-in and fan-out (Glorot and Bengio, 2010)."""

    def matrix(self, weight: Tensor, branches: int | None) -> None:
        nn.init.xavier_uniform_(weight)
