from math import ceil

from torch import Tensor, nn

from tzoo.blocks.attention import SelfAttention
from tzoo.blocks.context import Context
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.limits import Count, CountOrZero
from tzoo.blocks.patterns.base import Pattern, Span
from tzoo.ops.tokens import Tokens


class SegmentMemory(Pattern):
    """Each segment sees itself and the states that came before it (Dai et al., 2019).

    A layer's memory is its own input at earlier tokens, so all segments of a row are computed at
    once, and each further layer reaches further back. A document begins with an empty memory.
    """

    segment: Count = 128
    """Tokens in a segment, counted from the start of each document."""
    memory: CountOrZero = 128
    """How many tokens before its segment a query sees."""
    detach: bool = True
    """No gradient flows into the remembered states, as in Transformer-XL."""

    def allows(self, q: Tokens, k: Tokens, causal: bool) -> Tensor:
        start = q.position - q.position % self.segment
        return (k.position >= start - self.memory) & (k.position < start + self.segment)

    def reach(self, causal: bool) -> int:
        return self.memory + self.segment - 1

    def spans(self, q: Tokens, causal: bool) -> list[Span]:
        behind = q.position % self.segment
        return [(-behind - self.memory, self.segment - 1 - behind)]

    @property
    def carries(self) -> int:
        return ceil(self.memory / self.segment) * self.segment

    def build(self, stack: LayerOptions) -> nn.Module:
        return (DetachedMemory if self.detach and self.memory else SelfAttention)(self, stack)


class DetachedMemory(SelfAttention):
    """Remembered states get no gradient, but their projection to keys and values does."""

    ends_tokenwise = True

    def attend(self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, context: Context) -> Tensor:
        if context.cache or not x.requires_grad or x.shape[1] <= self.mixer.segment:
            return super().attend(q, k, v, x, context)
        state = {name: value.detach() for name, value in context.state.items()}
        detached = context.replace(state=state, passed={})
        _, held_k, held_v = self.project(x.detach(), detached, self.qkv, self.modifiers_at["qkv"])
        held_k = context.rotate(held_k)
        plan, bias, size = context.plan(self.mixer, k), context.bias, self.mixer.segment
        segment = (context.tokens.position // size)[..., None]
        if self.materializes_scores(context):
            own = segment == segment.mT
            live, held = (self.scores(q, keys, plan, bias) for keys in (k, held_k))
            weights = self.weights(live.where(own, held), context)
            return self.weighted(weights * own, v) + self.weighted(weights * ~own, held_v)
        # A key has a gradient in its own segment and is detached for later ones. Segments that
        # cannot see each other are computed in one kernel call.
        calls = min(1 + self.mixer.carries // size, ceil(q.shape[2] / size))
        heads = []
        for own in (segment % calls == call for call in range(calls)):
            heads.append(
                own * self.kernel(q, k.where(own, held_k), v.where(own, held_v), plan, bias)
            )
        return sum(heads[1:], heads[0])
