from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.limits import Heads, Width
from tzoo.blocks.mixer.recurrent import GroupRmsNorm, Recurrent, RecurrentModule
from tzoo.ops.normalize import normalize
from tzoo.ops.recurrence.definition import Recurrence

_LENGTH_EPS = 1e-6


class GatedDelta(Recurrent):
    """A memory that decays, and in which a value replaces its key's last (Yang et al., 2024).

    Each head's state has `head_dim` x `value_dim` numbers. The layer is Qwen3-Next's.
    """

    heads: Heads | None = None
    """Heads, each with its own values and state; as the model's `heads` if unset."""
    key_heads: Heads | None = None
    """Heads of queries and keys, which several heads may share; as `heads` if unset."""
    head_dim: Width | None = None
    """The width of queries and keys; as the model's heads if unset."""
    value_dim: Width | None = None
    """The width of values; as `head_dim` if unset."""
    negative_eigenvalues: bool = False
    """Lets a token flip the state's sign, as tracking parity needs (Grazzi et al., 2025)."""
    eps: PositiveFloat = 1e-6
    """Added to the mean square in the norm of the heads' output."""

    def build(self, stack: LayerOptions) -> nn.Module:
        return GatedDeltaModule(self, stack)

    def conflict(self, stack: LayerOptions, causal: bool) -> str | None:
        if (heads := self.heads or stack.heads) % (self.key_heads or heads):
            return f"its key_heads must divide its {heads} heads"
        return super().conflict(stack, causal)


class GatedDeltaModule(RecurrentModule):
    def __init__(self, mixer: GatedDelta, stack: LayerOptions) -> None:
        heads, key_width = mixer.heads or stack.heads, mixer.head_dim or stack.head_width
        value_width = mixer.value_dim or key_width
        keys, values = (mixer.key_heads or heads) * key_width, heads * value_width
        super().__init__(mixer, stack, [keys, keys, values], [heads] * 2, values, conv_bias=False)
        self.widths = key_width, key_width, value_width
        self.reflects = mixer.negative_eigenvalues
        self.norm = GroupRmsNorm(value_width, mixer.eps)

    def recurrence(self, inputs: Tensor, steps: Tensor) -> Recurrence:
        # A reflection that is rounded to 16 bits may stretch the state a little at every token.
        inputs = inputs.to(steps.dtype) if self.reflects else inputs
        parts = zip(inputs.split(self.input.sections, -1), self.widths, strict=True)
        q, k, v = (part.unflatten(-1, (-1, width)) for part, width in parts)  # b n h d
        q, k = normalize(q, _LENGTH_EPS, q.shape[-1] ** -0.5), normalize(k, _LENGTH_EPS)
        beta, dt = steps.chunk(2, -1)
        beta = 2 * beta.sigmoid() if self.reflects else beta.sigmoid()
        return Recurrence(q, k, v, self.log_decay(F.softplus(dt + self.dt_bias)), beta, delta=True)

    def gated(self, outputs: Tensor, values: Tensor, gate: Tensor) -> Tensor:
        return self.norm(outputs) * gate
