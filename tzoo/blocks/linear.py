"""The linear map that every block uses."""

from torch import Tensor, nn

from tzoo.ops.linear import linear


class Linear(nn.Linear):
    """`outputs` may list several maps that are computed as one, such as q, k and v.

    `ends_branch` tells initialization that the output joins the residual stream.
    """

    def __init__(
        self, inputs: int, outputs: int | list[int], bias: bool = True, ends_branch: bool = False
    ) -> None:
        sections = (outputs,) if isinstance(outputs, int) else tuple(outputs)
        super().__init__(inputs, sum(sections), bias)
        self.sections, self.ends_branch = sections, ends_branch

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
