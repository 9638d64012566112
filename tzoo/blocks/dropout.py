"""The dropout that every block uses."""

from torch import Tensor, nn

from tzoo.ops.dropout import dropout


class Dropout(nn.Dropout):
    """`nn.Dropout`, with masks that are faster to draw on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p) if self.training and self.p else x
