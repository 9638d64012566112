from collections.abc import Callable
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from tzoo.blocks.roles import Role
from tzoo.core.options import Part

Update = Literal["adam", "muon"]
"""An update whose entries all have one size, as Adam's and Lion's have, or an orthogonal one."""

Fill = Callable[[Tensor, int | None], None]
"""Fills a weight. If it ends a residual branch, it is given the number of branches."""


class Parametrization(Part):
    """The standard one: nothing follows the size, apart from what `init` does."""

    kind: ClassVar[str] = "parametrization"
    transfers_rates: ClassVar[bool] = False
    """The best learning rate is the same at every size."""

    def score_scale(self, head_width: int) -> float:
        """Multiplies the attention scores."""
        return head_width**-0.5

    def branch_scale(self, depth: int) -> float:
        """Multiplies what each branch adds to the residual stream."""
        return 1.0

    def embedding_scale(self, width: int) -> float:
        """Multiplies the embeddings of a model that scales them."""
        return width**0.5

    def readout_scale(self, width: int) -> float:
        """Multiplies the features that the output layer reads."""
        return 1.0

    def draw(self, fill: Fill, weight: Tensor, branches: int | None, by_fan_in: bool) -> None:
        """Gives a weight its first values. Tables and the output layer are not `by_fan_in`."""
        fill(weight, branches)

    def rate_factor(self, module: nn.Module, weight: Tensor, role: Role, update: Update) -> float:
        """Multiplies the learning rate of a matrix of `module`, if it is not the output layer."""
        return 1.0

    def gradient_scale(self, width: int, depth: int) -> float:
        """The relative size of a gradient's entries, which Adam's `eps` must follow."""
        return 1.0

    def at_depth(self, old: int, new: int) -> dict[str, Any]:
        """The options under which trained layers compute the same in a stack of another depth."""
        return {}

    def keeps_meaning(self, trained: "Parametrization", old: int, new: int) -> bool:
        """Whether weights trained under `trained`, in `old` layers, may go on in `new` layers."""
        rescaled = trained.changed(trained.at_depth(old, new))
        return self.dump() in (trained.dump(), rescaled.dump())
