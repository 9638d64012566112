"""What changes attention scores before the softmax: a bias, and then any function."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from tzoo.ops.tokens import Tokens


class Bias:
    """A term added to the scores. The layers of one forward pass share what it computes."""

    def __init__(
        self,
        function: Callable[[Tokens, Tokens, Tensor], Tensor],
        heads: Tensor,
        needs_gradient: bool,
    ) -> None:
        """`function(q, k, head)` gives the term. `heads` holds the index of each head."""
        self.function, self.heads, self.needs_gradient = function, heads, needs_gradient
        self.terms: dict[Hashable, Tensor] = {}

    def __call__(self, q: Tokens, k: Tokens, head: Tensor | None = None) -> Tensor:
        return self.function(q, k, _along_heads(self.heads, q) if head is None else head)

    def shared(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """The result of `make`, which only the first layer to ask for `key` computes."""
        if key not in self.terms:
            # Other layers use the term too, so activation checkpointing must not own its graph.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                self.terms[key] = make()
        return self.terms[key]


class ScoreMod:
    """Elementwise functions `(scores, q, k, head) -> scores`, like FlexAttention's `score_mod`."""

    def __init__(
        self, functions: Sequence[Callable[..., Tensor]], parameters: Sequence[Tensor] = ()
    ) -> None:
        self.functions = functions
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        """What the functions train, for kernels that write their own backward pass."""

    def __call__(self, scores: Tensor, q: Tokens, k: Tokens, head: Tensor | None = None) -> Tensor:
        if head is None:
            head = _along_heads(torch.arange(scores.shape[1], device=scores.device), q)
        for function in self.functions:
            scores = function(scores, q, k, head).to(scores.dtype)
        return scores


def share_of_keys(lse: Tensor, sinks: Tensor) -> Tensor:
    """The weight that the sinks leave to the keys. `lse` is (batch, heads, queries, 1)."""
    return torch.sigmoid(lse - sinks.view(-1, 1, 1))


def _along_heads(heads: Tensor, q: Tokens) -> Tensor:
    return heads.view(1, -1, *[1] * (q.position.ndim - 2))
