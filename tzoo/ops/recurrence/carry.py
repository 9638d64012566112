"""Hands a state from chunk to chunk. It is the only sequential part of a chunked scan.

As one operator, its loop is not unrolled by the compiler, so one graph serves every length.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula


def carry(transitions: Tensor, updates: Tensor, first: Tensor) -> Tensor:
    """`first` and each later `state = transitions[c] @ state + updates[c]`, along the first axis.

    `updates` is (chunks, ..., rows, columns). Transitions with 1 row multiply elementwise.
    """
    return _carry(transitions, updates, first, False)


def _states(transitions: Tensor, updates: Tensor, first: Tensor, backwards: bool) -> Tensor:
    states = first.new_empty(len(updates) + 1, *first.shape)
    (states[:-1] if backwards else states[1:]).copy_(updates)
    states[-1 if backwards else 0] = first
    each, factors = states.flatten(1, -3).unbind(), transitions.flatten(1, -3).unbind()
    if backwards:
        each, factors = each[::-1], factors[::-1]
    add_product = Tensor.addcmul_ if transitions.shape[-2] == 1 else Tensor.baddbmm_
    for state, factor, following in zip(each, factors, each[1:], strict=False):
        add_product(following, factor, state)
    return states


_carry = torch.library.custom_op("tzoo::carry", _states, mutates_args=())


@_carry.register_fake
def _(transitions: Tensor, updates: Tensor, first: Tensor, backwards: bool) -> Tensor:
    return first.new_empty(updates.shape[0] + 1, *first.shape)


@register_flop_formula(torch.ops.tzoo.carry)
def _(transitions: torch.Size, updates: torch.Size, *_: Any, **__: Any) -> int:
    return 0 if transitions[-2] == 1 else 2 * updates.numel() * transitions[-1]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)
    ctx.update_type, ctx.backwards = inputs[1].dtype, inputs[3]


def _gradients(ctx: Any, d_states: Tensor) -> tuple[Tensor | None, ...]:
    """The gradient follows the same recurrence, transposed and in the other direction."""
    transitions, states = ctx.saved_tensors
    elementwise = transitions.shape[-2] == 1
    early, late = slice(None, -1), slice(1, None)
    read, written, first, last = (late, early, -1, 0) if ctx.backwards else (early, late, 0, -1)
    transposed = transitions if elementwise else transitions.mT
    total = _carry(transposed, d_states[read], d_states[last], not ctx.backwards)
    if elementwise:
        d_transitions = (total[written] * states[read]).sum_to_size(transitions.shape)
    else:
        d_transitions = total[written] @ states[read].mT
    return d_transitions, total[written].to(ctx.update_type), total[first], None


_carry.register_autograd(_gradients, setup_context=_keep)
