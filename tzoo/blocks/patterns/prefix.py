import torch
from torch import Tensor

from tzoo.blocks.limits import CountOrZero
from tzoo.blocks.patterns.dense import Dense
from tzoo.ops.tokens import Tokens


class Prefix(Dense):
    """Bidirectional over a prompt, then causal (Raffel et al., 2020).

    In a stack that is bidirectional anyway, this is dense attention.
    """

    length: CountOrZero = 16
    """Tokens in the prompt, where a call gives no `prefix_lengths`."""

    @property
    def prefix_length(self) -> int:
        return self.length

    def mark(self, tokens: Tokens, causal: bool, keys: Tensor | None) -> Tokens:
        if "prefix_length" in tokens.marks:
            return tokens
        return tokens.marked(prefix_length=torch.full_like(tokens.position, self.length))

    def lookahead(self, q: Tokens) -> Tensor:
        return (q["prefix_length"] - 1 - q.position).clamp(min=0)
