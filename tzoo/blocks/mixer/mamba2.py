from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.limits import Heads, Width
from tzoo.blocks.mixer.recurrent import GroupRmsNorm, Recurrent, RecurrentModule
from tzoo.core.errors import OptionError
from tzoo.ops.recurrence.definition import Recurrence


class Mamba2(Recurrent):
    """A selective state space, in which each token sets how fast it decays (Dao and Gu, 2024).

    The state has `expand` x dim x `state` numbers. The paper's model has `feedforward: none`.
    """

    expand: Annotated[float, Field(gt=0, le=64)] = 2
    """The inner width, as a multiple of dim."""
    head_dim: Width | None = None
    """Inner channels that decay together; as the model's heads if unset."""
    state: Width = 128
    """Numbers of state for each inner channel."""
    groups: Heads = 1
    """Sets of heads, each with its own B and C and its own norm."""
    conv_bias: bool = True
    """The convolution has a bias."""
    dt_limit: tuple[NonNegativeFloat, PositiveFloat] | None = None
    """The least and the greatest step size."""
    eps: PositiveFloat = 1e-5
    """Added to the mean square in the norm of the output."""

    @model_validator(mode="after")
    def _limits_are_ordered(self) -> Self:
        if self.dt_limit and self.dt_limit[0] >= self.dt_limit[1]:
            raise OptionError("dt_limit", "the least step size must come first")
        return self

    def build(self, stack: LayerOptions) -> nn.Module:
        return Mamba2Module(self, stack)

    def conflict(self, stack: LayerOptions, causal: bool) -> str | None:
        inner, width = self.sizes(stack)
        if not inner or inner % (width * self.groups):
            return (
                f"its inner width of {inner} cannot be split into {self.groups} group(s) of heads "
                f"of {width}; change its expand, head_dim or groups"
            )
        return super().conflict(stack, causal)

    def sizes(self, stack: LayerOptions) -> tuple[int, int]:
        """The inner width, and that of a head."""
        return int(self.expand * stack.dim), self.head_dim or stack.head_width


class Mamba2Module(RecurrentModule):
    def __init__(self, mixer: Mamba2, stack: LayerOptions) -> None:
        inner, width = mixer.sizes(stack)
        heads, states = inner // width, mixer.groups * mixer.state
        super().__init__(mixer, stack, [inner, states, states], [heads], inner, mixer.conv_bias)
        self.widths = width, mixer.state, mixer.state
        self.groups, self.dt_limit = mixer.groups, mixer.dt_limit
        self.D = nn.Parameter(torch.ones(heads))
        self.norm = GroupRmsNorm(inner, mixer.eps)

    def recurrence(self, inputs: Tensor, steps: Tensor) -> Recurrence:
        parts = zip(inputs.split(self.input.sections, -1), self.widths, strict=True)
        x, b, c = (part.unflatten(-1, (-1, width)) for part, width in parts)
        dt = F.softplus(steps + self.dt_bias)
        dt = dt.clamp(*self.dt_limit) if self.dt_limit else dt
        return Recurrence(q=c, k=b, v=x, log_decay=self.log_decay(dt), strength=dt)

    def gated(self, outputs: Tensor, values: Tensor, gate: Tensor) -> Tensor:
        y = torch.addcmul(outputs, values, self.D[:, None].to(values.dtype)) * gate
        return self.norm(y.flatten(2).unflatten(2, (self.groups, -1)))
