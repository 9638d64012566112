"""The recurrence as matrix products: attention within a chunk, and a state between chunks.

Products run in the type of the values. Decays, the triangular solve and the state stay wide.
In the shapes, c is the chunk, n the token in it, g the group and s the head in its group.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tzoo.ops.recurrence.carry import carry
from tzoo.ops.recurrence.definition import Recurrence
from tzoo.ops.recurrence.triangular import unit_triangular_inverse

CHUNK = 64  # about a head's width, where pairs within a chunk cost as much as its state


class _Decays(NamedTuple):
    """How much of the state survives. It is 0 across the start of a document."""

    pairs: Tensor
    """From each token to each later one: (c, b, g, s, n, n)."""
    entering: Tensor
    """From before the chunk to each token: (c, b, g, s, n)."""
    leaving: Tensor
    """From each token to the chunk's last: (c, b, g, s, n)."""


def chunked(inputs: Recurrence, state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the last state."""
    length, groups = inputs.k.shape[1:3]
    size = CHUNK if torch.compiler.is_compiling() else min(CHUNK, length)
    q, k = (_chunks(it, size).transpose(2, 3).contiguous() for it in (inputs.q, inputs.k))
    v = _chunks(inputs.v, size).unflatten(3, (groups, -1))  # c b n g s d
    log_decay, strength = (
        _chunks(it, size).mT.contiguous().unflatten(2, (groups, -1))
        for it in (inputs.log_decay, inputs.strength)
    )
    decays = _decays(log_decay, None if inputs.starts is None else _chunks(inputs.starts, size))
    scan = _delta_rule if inputs.delta else _additive
    outputs, state = scan(q, k, v, strength, decays, state.unflatten(1, (groups, -1)))
    outputs = outputs.permute(1, 0, 4, 2, 3, 5).flatten(3, 4).flatten(1, 2)  # b (c n) (g s) d
    return outputs[:, :length], state.flatten(1, 2)


def _additive(
    q: Tensor, k: Tensor, v: Tensor, strength: Tensor, decays: _Decays, state: Tensor
) -> tuple[Tensor, Tensor]:
    """State space duality (Dao and Gu, 2024). A group's heads lie side by side in its state."""
    v, narrow = v.transpose(2, 3), v.dtype  # c b g n s d
    heads = v.shape[-2:]
    kept = v * (decays.leaving * strength).mT[..., None].to(narrow)
    through = decays.entering[..., -1:].expand(*v.shape[:3], *heads).flatten(3)[..., None, :]
    states = carry(through, k.mT @ kept.flatten(4), state.transpose(2, 3).flatten(3))
    earlier = (q @ states[:-1].to(narrow)).unflatten(4, heads).transpose(3, 4)
    weights = (q @ k.mT)[:, :, :, None] * decays.pairs.to(narrow)
    within = weights @ (v.transpose(3, 4) * strength[..., None].to(narrow))
    outputs = torch.addcmul(within, earlier, decays.entering[..., None].to(narrow))
    return outputs, states[-1].unflatten(3, heads).transpose(2, 3)


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, strength: Tensor, decays: _Decays, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The WY form (Yang et al., 2024): one triangular solve tells what each token writes."""
    q, k, v = q[:, :, :, None], k[:, :, :, None], v.permute(0, 1, 3, 4, 2, 5)  # c b g s n d
    narrow, wide = v.dtype, state.dtype
    pairs = decays.pairs.to(narrow)
    # Decays factor out of the inverse, which keeps slow subnormal numbers out of the solver.
    inverse = unit_triangular_inverse((k @ k.mT).to(wide) * strength[..., None], narrow)
    solved = inverse * pairs * strength[..., None, :].to(narrow)
    # A token writes `values - keys @ S`, where S is the state that enters its chunk.
    entering = decays.entering[..., None].to(narrow)
    values, keys = solved @ v, solved @ (k * entering)
    kept = (k * decays.leaving[..., None].to(narrow)).mT
    identity = torch.eye(k.shape[-1], dtype=wide, device=k.device)
    transitions = decays.entering[..., -1:, None] * identity - (kept @ keys).to(wide)
    states = carry(transitions, kept @ values, state)
    before = states[:-1].to(narrow)
    weights = q @ k.mT * pairs
    return torch.addcmul(weights @ (values - keys @ before), q @ before, entering), states[-1]


def _decays(log_decay: Tensor, starts: Tensor | None) -> _Decays:
    # In base 2: where results underflow, a CPU's exp2 is ten times as fast as its exp.
    total, size = log_decay.cumsum(-1) / math.log(2), log_decay.shape[-1]
    entering, leaving = total.exp2(), (total[..., -1:] - total).exp2()
    sees = torch.ones(size, size, dtype=torch.bool, device=total.device).tril()
    if starts is not None:
        document = starts.cumsum(-1)[:, :, None, None]
        sees = sees & (document[..., None] == document[..., None, :])
        entering, leaving = entering * (document == 0), leaving * sees[..., -1, :]
    mask = torch.zeros_like(sees, dtype=total.dtype).masked_fill_(~sees, -math.inf)
    pairs = (total[..., None] - total[..., None, :]).add_(mask).exp2_()
    return _Decays(pairs, entering, leaving)


def _chunks(x: Tensor, size: int) -> Tensor:
    """From (b, length, ...) to (c, b, n, ...). The zeros that fill it up change no state."""
    count = (x.shape[1] + size - 1) // size
    if torch.compiler.is_compiling() or x.shape[1] % size:
        x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, count * size - x.shape[1]))
    return x.unflatten(1, (count, size)).transpose(0, 1)
