from collections.abc import Mapping

from torch import Tensor, nn

from tzoo.blocks.attention import SelfAttention
from tzoo.blocks.context import Context
from tzoo.blocks.declarations import overrides
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.limits import Count, CountOrZero
from tzoo.blocks.modifiers.base import attach_modifiers
from tzoo.blocks.patterns.sliding_window import SlidingWindow
from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.compiling import eagerly
from tzoo.ops.host import upload
from tzoo.ops.tokens import Tokens


class Longformer(SlidingWindow):
    """A dilated window, and global tokens that see and are seen by all (Beltagy et al., 2020).

    `global_attention_mask` chooses further global tokens for each example.
    """

    dilation: Count = 1
    """The window takes every `dilation`-th token, and so reaches that much farther."""
    global_tokens: CountOrZero = 1
    """How many first tokens of each document are global."""
    global_projections: bool = False
    """Global queries use projections of their own, as in the paper's pretrained models."""

    def reach(self, causal: bool) -> int:
        return super().reach(causal) * self.dilation

    def band(self, causal: bool) -> int | None:
        plain = self.dilation == 1 and not overrides(self, Longformer, "allows")
        return self.reach(causal) if plain else None

    def allows(self, q: Tokens, k: Tokens, causal: bool) -> Tensor:
        near = super().allows(q, k, causal)
        return near & (q.position % self.dilation == k.position % self.dilation)

    def mark(self, tokens: Tokens, causal: bool, keys: Tensor | None) -> Tokens:
        if not self.global_tokens:
            return tokens
        return tokens.with_global(tokens.position < self.global_tokens)

    def build(self, stack: LayerOptions) -> nn.Module:
        return (GlobalProjections if self.global_projections else SelfAttention)(self, stack)


class GlobalProjections(SelfAttention):
    """Recomputes the global queries' rows from a second set of queries, keys and values."""

    ends_tokenwise = True

    def __init__(self, pattern: Longformer, stack: LayerOptions) -> None:
        super().__init__(pattern, stack)
        self.global_qkv = stack.projection.build(stack)
        self.global_modifiers_at = attach_modifiers(self, stack, ["qkv"], "global_modifiers")

    def attend(self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, context: Context) -> Tensor:
        plan = context.plan(self.mixer)
        if "is_global" not in plan.queries.marks:
            return super().attend(q, k, v, x, context)
        global_q, global_k, global_v = self._project_globally(x, context)
        is_global = plan.queries["is_global"][..., None]
        if self.materializes_scores(context):
            own = self.scores(global_q, global_k, plan, context.bias)
            scores = own.where(is_global, self.scores(q, k, plan, context.bias))
            weights = self.weights(scores, context)
            return self.weighted(weights, global_v).where(is_global, self.weighted(weights, v))
        local = self.kernel(q, k, v, plan, context.bias)
        rows, of_rows = _global_rows(plan)
        if rows is None:
            own = self.kernel(global_q, global_k, global_v, plan, context.bias)
            return own.where(is_global, local)
        if not rows.shape[0]:
            return local
        own = self.kernel(global_q[:, :, rows], global_k, global_v, of_rows, context.bias)
        return local.index_copy(2, rows, own.where(is_global[:, :, rows], local[:, :, rows]))

    def plan_call(self, x: Tensor, context: Context) -> None:
        super().plan_call(x, context)
        if "is_global" in (plan := context.plan(self.mixer)).queries.marks:
            rows, of_rows = _global_rows(plan)
            if rows is not None and len(rows):
                self.prepare_kernel(x, of_rows, context.bias)

    def _project_globally(self, x: Tensor, context: Context) -> tuple[Tensor, ...]:
        aside = context.replace(passed={})  # later layers get what the local projections pass on
        q, k, v = self.project(x, aside, self.global_qkv, self.global_modifiers_at["qkv"])
        return context.rotate(q), *context.append_to_cache(
            self.mixer, context.rotate(k), v, name="global"
        )

    def inherit(self, name: str, weights: Mapping[str, Tensor], source: nn.Module) -> Tensor | None:
        """copied from the local projections"""
        return weights.get(name.removeprefix("global_"))


def _global_rows(plan: AttentionPlan) -> tuple[Tensor | None, AttentionPlan]:
    """The columns with a global query, and their plan. None if the host cannot tell them."""

    def find() -> tuple[Tensor | None, AttentionPlan | None]:
        if not plan.queries.is_on_host:
            return None, None
        rows = plan.queries.host["is_global"].any(0).flatten().nonzero()[:, 0]
        return upload(rows, plan.queries.position.device), plan.rows(rows)

    if plan.traced:
        return None, plan
    rows, of_rows = plan.derive("global rows", lambda: eagerly(find))
    return rows, of_rows or plan
