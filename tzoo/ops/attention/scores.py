"""What changes attention scores before the softmax: a bias, and then any function."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor, nn

from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.tokens import Tokens


class Bias:
    """A term added to the scores. The layers of one forward pass share what it computes."""

    def __init__(
        self,
        function: Callable[[Tokens, Tokens, Tensor], Tensor],
        heads: Tensor,
        needs_gradient: bool,
        by_distance: bool = False,
    ) -> None:
        """`function(q, k, head)` gives the term. `heads` holds the index of each head.

        `by_distance` says that it reads only the difference of two tokens' positions.
        """
        self.function, self.heads = function, heads
        self.needs_gradient, self.by_distance = needs_gradient, by_distance
        self._of_plans: list[tuple[AttentionPlan, str, Tensor]] = []  # a graph cannot hash a plan
        self._of_tiles: dict[Hashable, Tensor] = {}

    def __call__(self, q: Tokens, k: Tokens, head: Tensor | None = None) -> Tensor:
        return self.function(q, k, _along_heads(self.heads, q) if head is None else head)

    def at_positions(self, queries: Tensor, keys: Tensor) -> Tensor:
        """The term of a bias `by_distance`."""
        q, k = (Tokens(it, torch.ones_like(it)) for it in (queries, keys))
        return self(q, k)

    def at_each_distance(self, tokens: Tokens) -> Tensor:
        """(heads, 2 x length - 1), from the farthest earlier key to the farthest later one."""
        keys = torch.arange(2 * tokens.length - 1, device=self.heads.device).view(1, 1, 1, -1)
        term = self.at_positions(keys[..., tokens.length - 1, None], keys)
        return term[0, :, 0].expand(len(self.heads), -1)

    def of_all_pairs(self, plan: AttentionPlan) -> Tensor:
        """(batch or 1, heads, queries, keys). It may be anything where the plan allows no pair."""
        if not (self.by_distance and not plan.traced and plan.contiguous):
            return self(plan.queries.as_queries(), plan.keys.as_keys())
        # Each diagonal is one number, whose gradient is then a plain sum.
        diagonals = self.at_each_distance(plan.keys).unfold(1, plan.keys.length, 1)
        return diagonals.contiguous().flip(1)[None]

    def shared(self, plan: AttentionPlan, name: str, make: Callable[[], Tensor]) -> Tensor:
        """The result of `make`, which only the first layer to ask for it computes."""
        for known, known_name, term in self._of_plans:
            if known is plan and known_name == name:
                return term
        term = outside_checkpoints(make)
        if plan.keeps_results:
            self._of_plans.append((plan, name, term))
        return term

    def of_tiles(self, tiles: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """`shared`, for one of many batches of tiles."""
        if tiles not in self._of_tiles:
            self._of_tiles[tiles] = outside_checkpoints(make)
        return self._of_tiles[tiles]


def outside_checkpoints(make: Callable[[], Tensor]) -> Tensor:
    """For what a layer computes only once. Activation checkpointing must not own its graph."""
    if torch.compiler.is_compiling():
        return make()
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        return make()


class ScoreMod:
    """Elementwise functions `(scores, q, k, head) -> scores`, like FlexAttention's `score_mod`."""

    def __init__(
        self, functions: Sequence[Callable[..., Tensor]], parameters: Sequence[Tensor] = ()
    ) -> None:
        """`parameters` are those of the functions that are no modules."""
        self.functions, self._parameters = functions, parameters

    @property
    def parameters(self) -> list[Tensor]:
        """What the functions train, for kernels that write their own backward pass."""
        modules = (it for it in self.functions if isinstance(it, nn.Module))
        found = *self._parameters, *(each for it in modules for each in it.parameters())
        return [parameter for parameter in found if parameter.requires_grad]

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
