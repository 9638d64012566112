"""The recurrence, one token at a time."""

from typing import NamedTuple

import torch
from torch import Tensor


class Recurrence(NamedTuple):
    """For each token and head, with a state `S` of (key width, value width):

        S = exp(log_decay) * S
        S = S + strength * outer(k, v - k @ S if delta else v)
        output = q @ S

    Consecutive heads share their queries and keys, in groups.
    """

    q: Tensor
    """(batch, length, groups, key width), as is `k`."""
    k: Tensor
    v: Tensor
    """(batch, length, heads, value width)."""
    log_decay: Tensor
    """(batch, length, heads), in float32 or wider, as is `strength`."""
    strength: Tensor
    delta: bool = False
    """The delta rule: a value replaces what the state holds for its key."""
    starts: Tensor | None = None
    """(batch, length): true where the state is emptied before the token is read."""

    def empty_state(self) -> Tensor:
        batch, _, heads, width = self.v.shape
        return self.log_decay.new_zeros(batch, heads, self.k.shape[-1], width)


def step(token: Recurrence, state: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the next state, for a length of 1."""
    sharers = token.v.shape[2] // token.k.shape[2]
    q, k = (it.repeat_interleave(sharers, 2) for it in (token.q, token.k))
    q, k, v = (it.transpose(1, 2).to(state.dtype) for it in (q, k, token.v))  # b h 1 d
    decay = token.log_decay.exp()
    if token.starts is not None:
        decay = decay.masked_fill(token.starts[..., None], 0)
    state = state * decay.mT[..., None]
    written = (v - k @ state if token.delta else v) * token.strength.mT[..., None]
    state = torch.addcmul(state, k.mT, written)
    return (q @ state).transpose(1, 2).to(token.v.dtype), state


def stepwise(inputs: Recurrence, state: Tensor) -> tuple[Tensor, Tensor]:
    """All steps as one operator, which an export turns into ONNX's `Scan` for any length."""
    from torch._higher_order_ops import scan  # torch has no public name for it yet

    def advance(state: Tensor, terms: list[Tensor]) -> tuple[Tensor, Tensor]:
        q, k, v, log_decay, strength, *starts = (it[:, None] for it in terms)
        output, state = step(Recurrence(q, k, v, log_decay, strength, delta, *starts), state)
        return state, output[:, 0]

    delta = inputs.delta
    terms = [it.transpose(0, 1).clone() for it in inputs if isinstance(it, Tensor)]
    state, outputs = scan(advance, state, terms)
    return outputs.transpose(0, 1), state
