"""What the recurrent mixers share: the convolution, documents, the cache and both directions."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.limits import Few
from tzoo.blocks.linear import Linear
from tzoo.blocks.mixer.base import Mixer
from tzoo.core.errors import TzooError
from tzoo.ops.normalize import normalize
from tzoo.ops.recurrence.definition import Recurrence
from tzoo.ops.recurrence.dispatch import recur
from tzoo.ops.short_conv import causal_conv
from tzoo.ops.tokens import Tokens

# Mamba-2's ranges for the first rates of decay and the first step sizes.
_RATES, _STEPS = (1.0, 16.0), (0.001, 0.1)


class Recurrent(Mixer):
    """A mixer that keeps a state of a fixed size in place of keys and values."""

    is_attention: ClassVar[bool] = False

    conv: Few = 4
    """Tokens that the short convolution before the recurrence covers."""

    @property
    def subquadratic(self) -> bool:
        return True

    def conflict(self, stack: LayerOptions, causal: bool) -> str | None:
        if any(mixer.is_attention for mixer in stack.attention):
            if stack.position.biases_scores and not _reaches_attention(stack):
                return "no attention layer has its position bias; reorder the list of positions"
            return None
        if stack.position.biases_scores:
            return "no layer has scores to add a position bias to; use position: none"
        of_attention = {
            "kv_heads": stack.key_heads != stack.heads,
            "qk_norm": stack.qk_norm,
            "attention_scale": stack.attention_scale,
            "attention_dropout": stack.attention_dropout,
            "kernel": stack.kernel != "auto",
        }
        unread = [name for name, is_set in of_attention.items() if is_set]
        if unread and not stack.cross:
            return f"no layer has attention, so nothing reads {unread[0]}; leave it out"
        return None


class RecurrentModule(nn.Module, ABC):
    """A linear map, a short convolution, the recurrence, a gated norm and a linear map.

    Where the stack is not causal, the recurrence also runs backwards and the outputs are added.
    That direction has its own convolution, or the layer could not tell left from right.
    """

    keeps_cache = True
    keeps_float = ("step",)  # it is tiny, and its errors would add up over the tokens

    def __init__(
        self,
        mixer: Recurrent,
        stack: LayerOptions,
        inputs: list[int],
        steps: list[int],
        inner: int,
        conv_bias: bool,
    ) -> None:
        """`inputs` and `steps` list the widths that those maps give. Each step has one per head."""
        super().__init__()
        self.mixer, heads, channels = mixer, steps[0], sum(inputs)
        self.roles = {"*conv.weight": "other"}
        self.input = Linear(stack.dim, inputs, stack.bias)
        self.gate = Linear(stack.dim, inner, stack.bias)
        self.step = Linear(stack.dim, steps, stack.bias)
        self.conv = nn.Conv1d(channels, channels, mixer.conv, groups=channels, bias=conv_bias)
        self.A_log = nn.Parameter(torch.empty(heads).uniform_(*_RATES).log())
        first_steps = torch.empty(heads).uniform_(*map(math.log, _STEPS)).exp()
        self.dt_bias = nn.Parameter(first_steps.expm1().log())  # the inverse of softplus
        self.output = Linear(inner, stack.dim, stack.bias, ends_branch=True)
        if not stack.causal:
            self.reverse_conv = nn.Conv1d(
                channels, channels, mixer.conv, groups=channels, bias=conv_bias
            )

    @abstractmethod
    def recurrence(self, inputs: Tensor, steps: Tensor) -> Recurrence:
        """From the convolved output of `input`, and that of `step` in float32 or wider."""

    @abstractmethod
    def gated(self, outputs: Tensor, values: Tensor, gate: Tensor) -> Tensor:
        """What `output` reads. All three arguments are (batch, length, heads, width)."""

    def forward(self, x: Tensor, context: Context) -> Tensor:
        tokens, key = context.tokens, (context.layer, "recurrent")
        inputs, steps = context.tokenwise(self.input, x), self.step(x)
        steps = steps.to(torch.promote_types(steps.dtype, torch.float32))
        held = context.cache.states.get(key, ()) if context.cache else ()
        if held and held[0].shape[0] != x.shape[0]:
            raise TzooError(f"the cache holds {len(held[0])} rows, but this call has {len(x)}.")
        outputs, values, held = self.scan(inputs, steps, tokens, self.conv, *held)
        if context.cache:
            # Copies, since a view would keep the tensors of the whole prompt alive.
            context.cache.states[key] = tuple(it.clone() for it in held)
        if not context.causal:
            back = self.scan(inputs.flip(1), steps.flip(1), _reversed(tokens), self.reverse_conv)
            outputs, values = outputs + back[0].flip(1), values + back[1].flip(1)
        gate = F.silu(context.tokenwise(self.gate, x))
        mixed = self.gated(outputs, values, gate.view(outputs.shape)).flatten(2)
        return context.tokenwise(self.output, mixed.to(x.dtype))

    def scan(
        self,
        inputs: Tensor,
        steps: Tensor,
        tokens: Tokens,
        conv: nn.Conv1d,
        earlier: Tensor | None = None,
        state: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        """One direction: its outputs, its values, and what a later call continues from."""
        inputs, earlier = causal_conv(inputs, conv.weight[:, 0], conv.bias, tokens, earlier)
        terms = self.recurrence(F.silu(inputs), steps)
        if tokens.layout is None:  # padding neither decays the state nor writes to it
            real = tokens.real[:, 0]
            terms = terms._replace(
                log_decay=terms.log_decay * real[..., None],
                strength=terms.strength * real[..., None],
                starts=real & (tokens.position[:, 0] == 0),
            )
        outputs, state = recur(terms, state)
        return outputs, terms.v, (earlier, state)

    def log_decay(self, step_size: Tensor) -> Tensor:
        return -self.A_log.to(step_size.dtype).exp() * step_size


class GroupRmsNorm(nn.Module):
    """An RMS norm over the last axis. Its gains may cover several such groups of channels."""

    def __init__(self, gains: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(gains)), eps

    def forward(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        return normalize(x, self.eps * width, width**0.5) * self.weight.view(-1, width).to(x.dtype)


def _reaches_attention(stack: LayerOptions) -> bool:
    """Whether some attention layer has this layer's position scheme."""
    layers = zip(stack.cycled(stack.attention), stack.cycled(stack.positions), strict=True)
    return any(mixer.is_attention and position == stack.position for mixer, position in layers)


def _reversed(tokens: Tokens) -> Tokens:
    if tokens.layout is not None:
        return tokens
    from_end = (tokens.lengths() - 1 - tokens.position) * tokens.real
    return Tokens(from_end.flip(-1), tokens.segment.flip(-1))
