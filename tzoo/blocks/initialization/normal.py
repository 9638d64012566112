from pydantic import PositiveFloat
from torch import Tensor

from tzoo.blocks.initialization.base import Init


class Normal(Init):
    """Normal weights of one deviation, as in BERT and GPT-2."""

    std: PositiveFloat = 0.02
    """The standard deviation."""
    scale_by_depth: bool = True
    """Shrinks the last map of each residual branch by the root of their number, as GPT-2 does."""

    def matrix(self, weight: Tensor, branches: int | None) -> None:
        weight.normal_(std=self.std / (branches**0.5 if branches and self.scale_by_depth else 1))

    def table(self, weight: Tensor) -> None:
        weight.normal_(std=self.std)
