from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.layers.base import Block, Layer
from tzoo.blocks.linear import Linear

_DEVIATIONS = "hyper_connections.deviations"


class HyperConnections(Block):
    """Several residual streams, which each branch reads, mixes and writes (Zhu et al., 2025).

    A layer's hidden state is the mean of its streams. At the start of training the model
    computes what `standard` does.
    """

    streams: Annotated[int, Field(ge=2, le=64)] = 4
    """How many residual streams there are. The memory that they take grows in proportion."""
    dynamic: bool = True
    """The connections also depend on each token's streams."""

    def build(self, stack: LayerOptions) -> Layer:
        return HyperLayer(self, stack)


class HyperLayer(Layer):
    tokenwise = True

    def __init__(self, options: HyperConnections, stack: LayerOptions) -> None:
        super().__init__(stack)
        self.streams, self.connections = options.streams, nn.ModuleDict()
        first = stack.layer * len(self.branch_names)
        for index, name in enumerate(self.branch_names, first):
            self.connections[name] = Connections(options, stack.dim, index % options.streams)

    def branches(self, x: Tensor, context: Context) -> Tensor:
        # Layers hand on the mean, and the deviations from it. A hook that changes the hidden
        # state between two layers therefore moves all streams.
        streams = x[:, :, None].expand(-1, -1, self.streams, -1)  # b n streams dim
        if _DEVIATIONS in context.state:
            streams = streams + context.state[_DEVIATIONS]
        for name in self.branch_names:
            read, streams, write = self.connections[name](streams)
            update = self.drop(self.branch(name, self.norm(name)(read), context), context)
            streams = torch.addcmul(streams, write, update[:, :, None])
        mean = streams.mean(2)
        context.pass_on(_DEVIATIONS, streams - mean[:, :, None])
        return mean


class Connections(nn.Module):
    """A row of weights for each stream: into the branch, into each stream, and from the branch."""

    roles: ClassVar[dict[str, str]] = {"*": "other"}
    keeps_float = ("dynamic",)

    def __init__(self, options: HyperConnections, dim: int, first_read: int) -> None:
        super().__init__()
        same = torch.eye(options.streams)
        ones = torch.ones(options.streams, 1)
        self.static = nn.Parameter(torch.cat([same[:, first_read, None], same, ones], 1))
        self.dynamic = Linear(dim, options.streams + 2, bias=False) if options.dynamic else None
        if self.dynamic:
            nn.init.zeros_(self.dynamic.weight)
            self.scale = nn.Parameter(torch.full((options.streams + 2,), 0.01))

    def forward(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The branch's input, the mixed streams, and each stream's share of the branch's output."""
        weights: Tensor = self.static
        if self.dynamic:
            normed = F.rms_norm(streams, streams.shape[-1:], eps=1e-6)
            weights = weights + self.scale * self.dynamic(normed).tanh()
        # Autocast would round the residual streams to 16 bits at every branch.
        with torch.autocast("cpu" if streams.is_meta else streams.device.type, enabled=False):
            mixed = weights[..., :-1].mT @ streams
        read, streams = mixed.split([1, streams.shape[2]], 2)
        return read[:, :, 0], streams, weights[..., -1:]
