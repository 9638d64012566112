"""Attention between the first tokens of linked passages (Zhao et al., 2020)."""

from typing import Any, Literal

import torch
from einops import rearrange
from torch import Tensor, nn

from tzoo.blocks.context import Context
from tzoo.blocks.dropout import Dropout
from tzoo.blocks.hooks import tokenwise_hook
from tzoo.blocks.linear import Linear
from tzoo.blocks.options import StackOptions

Graph = Literal["given", "none", "full"]


class ExtraHop(nn.Module):
    """Each passage's first token attends to its own and to its neighbours' first tokens.

    The paper maps the two attentions, side by side, through one matrix; that is this sum.
    """

    def __init__(self, stack: StackOptions, graph: Graph) -> None:
        super().__init__()
        self.graph, self.width = graph, stack.head_width
        self.scale = stack.score_scale
        inner = stack.heads * self.width
        self.qkv = Linear(stack.dim, [inner] * 3, stack.bias)
        self.dropout = Dropout(stack.dropout_of_weights)
        self.output = Linear(inner, stack.dim, stack.bias, ends_branch=True)

    def join(self, mixer: nn.Module) -> None:
        """Adds itself to any mixer, whose weights keep their names."""
        mixer.add_module("hop", self)
        mixer.register_forward_hook(_add_hop)

    def plan_call(self, x: Tensor, context: Context) -> int:
        """The most passages in a row."""
        tokens = context.tokens
        if tokens.layout is not None:
            return 1
        return context.planned.derive("passages", lambda: max(int(tokens.host.segment.max()), 1))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        tokens, count = context.tokens, self.plan_call(x, context)
        numbers = torch.arange(1, count + 1, device=x.device)[:, None]
        firsts = (tokens.segment == numbers) & (tokens.position == 0)  # (batch, passages, length)
        index = firsts.byte().argmax(-1, keepdim=True).expand(x.shape[0], -1, x.shape[-1])
        projected = self.qkv(x.gather(1, index))
        q, k, v = rearrange(projected, "b p (qkv h d) -> qkv b h p d", qkv=3, d=self.width)
        present, sees = firsts.any(-1), torch.eye(count, dtype=torch.bool, device=x.device)[None]
        if tokens.edges is not None and self.graph != "none":
            linked = tokens.edges[:, :count, :count] | (self.graph == "full")
            sees = sees | (linked & present[:, None])
        weights = (q @ k.mT * self.scale).masked_fill(~sees[:, None], -torch.inf).softmax(-1)
        heads = self.dropout(weights).to(v.dtype) @ v
        found = self.output(rearrange(heads, "b h p d -> b p (h d)"))
        return found.new_zeros(x.shape).scatter_add(1, index, found * present[..., None])


@tokenwise_hook
def _add_hop(mixer: Any, inputs: tuple[Tensor, Context], output: Tensor) -> Tensor:
    x, context = inputs
    return output + mixer.hop(x, context)
