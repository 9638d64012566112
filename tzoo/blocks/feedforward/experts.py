"""A feed-forward made of several, of which each token uses a few."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from tzoo.blocks.context import AuxLoss, Context
from tzoo.blocks.feedforward.base import FeedForward
from tzoo.blocks.feedforward.expert_list import ExpertList
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.linear import Linear, mark_branch_end
from tzoo.core.errors import OptionError
from tzoo.core.options import Choice, as_written
from tzoo.ops.grouped import group_sizes

MAX_EXPERTS = 1024
_TINY = 1e-20  # sigmoid scores can all round to 0


class MixtureOfExperts(FeedForward):
    """Routes each token to its top experts (Fedus et al., 2022).

    Experts have no capacity, so no token is dropped and none depends on the rest of the batch.
    Their outputs are weighted by the router's scores.
    """

    routes: ClassVar[bool] = True

    experts: Annotated[int, Field(ge=2, le=MAX_EXPERTS)] = 8
    """Experts in each layer."""
    top_k: PositiveInt = 2
    """Experts for each token."""
    expert: Annotated[FeedForward, Choice("feedforward", "mlp")] = as_written("mlp")
    """What each expert is."""
    balance: NonNegativeFloat = 0.01
    """The weight of each layer's balance loss, which is 1 when experts are used equally."""
    bias_rate: NonNegativeFloat | None = None
    """Balances by a bias on the choice of experts, which each step moves by this much."""
    score: Literal["softmax", "sigmoid"] = "softmax"
    """What turns the router's logits into scores."""
    normalize: bool | None = None
    """The chosen scores are rescaled to sum to one; if unset, where there are several."""
    scale: PositiveFloat = 1.0
    """Multiplies the routed experts' output."""
    groups: PositiveInt = 1
    """Equal groups of experts, each rated by the sum of its two best scores (DeepSeek-V3)."""
    top_groups: PositiveInt = 1
    """The groups from which a token may choose."""
    router_bias: bool = False
    """The router's logits have a trained bias."""
    shared: Annotated[FeedForward, Choice("feedforward", "mlp")] | None = None
    """An expert that reads every token (Dai et al., 2024). For several, make it wider."""
    shared_gate: bool = False
    """A sigmoid of each token scales the shared expert's output, as in Qwen."""

    @model_validator(mode="after")
    def _can_route(self) -> Self:
        if self.top_k > self.experts:
            raise OptionError("top_k", f"cannot exceed the {self.experts} experts")
        if self.experts % self.groups:
            raise OptionError("groups", f"must divide the {self.experts} experts")
        if self.top_groups > self.groups:
            raise OptionError("top_groups", f"cannot exceed the {self.groups} group(s)")
        if self.top_k > (within := self.top_groups * self.experts // self.groups):
            raise OptionError("top_groups", f"they hold {within} experts, fewer than top_k")
        for key, part in (("expert", self.expert), ("shared", self.shared)):
            if part and (part.routes or part.counts_tokens or part.absent):
                raise OptionError(key, "must treat each token alone, as mlp and gated do")
        if self.shared_gate and not self.shared:
            raise OptionError("shared_gate", "there is no shared expert to gate. Set shared")
        return self

    @property
    def couples_batch(self) -> bool:
        return self.balance > 0

    @property
    def counts_tokens(self) -> bool:
        return bool(self.balance or self.bias_rate)

    def build(self, stack: LayerOptions) -> nn.Module:
        return MoeModule(self, stack)


class MoeModule(nn.Module):
    tokenwise = True
    keeps_float = ("router", "shared_gate")  # they are tiny, and rounding would change the choices

    selection_bias: Tensor | None

    def __init__(self, options: MixtureOfExperts, stack: LayerOptions) -> None:
        super().__init__()
        self.options, count = options, options.experts
        # A single score that is rescaled to 1 would give the router no gradient.
        self.normalizes = options.top_k > 1 if options.normalize is None else options.normalize
        self.router = Linear(stack.dim, count, options.router_bias)
        self.experts = ExpertList(options.expert.build(stack) for _ in range(count))
        self.shared = options.shared.build(stack) if options.shared else None
        self.shared_gate = Linear(stack.dim, 1, bias=False) if options.shared_gate else None
        bias = None if options.bias_rate is None else torch.zeros(count, dtype=torch.float32)
        self.register_buffer("selection_bias", bias)
        for expert in (*self.experts, self.shared):
            if expert is not None:
                mark_branch_end(expert, stack.dim)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        rows, real = x.flatten(0, -2), None
        # Rows without a batch axis are those left after skipping, which are all real.
        if context.tokens.layout is None and x.ndim == 3:
            real = context.tokens.real[:, 0].expand(x.shape[:2]).reshape(-1, 1)
        scores = self.scores(rows)
        chosen = self.choose(scores.detach())
        gates = scores.gather(-1, chosen)
        if self.normalizes:
            gates = gates / (gates.sum(-1, keepdim=True) + _TINY)
        gates = gates * (
            self.options.scale if real is None else real.to(gates) * self.options.scale
        )
        output = self.experts(rows, chosen, gates.to(x.dtype), real, context)
        if self.shared is not None:
            shared = self.shared(rows, context)
            output = output + (
                shared if self.shared_gate is None else shared * self.shared_gate(rows).sigmoid()
            )
        if context.aux_losses is not None and self.options.counts_tokens:
            context.aux_losses.append(self._balancing(scores, chosen, real))
        return output.view_as(x)

    def scores(self, rows: Tensor) -> Tensor:
        """Outside autocast: in 16 bits, close experts tie and the choice flickers."""
        with torch.autocast("cpu" if rows.is_meta else rows.device.type, enabled=False):
            logits = self.router(rows.to(self.router.weight.dtype))
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            return logits.softmax(-1) if self.options.score == "softmax" else logits.sigmoid()

    def choose(self, scores: Tensor) -> Tensor:
        """Each token's experts. The bias decides which they are, but not their weights."""
        options = self.options
        if self.selection_bias is not None:
            scores = scores + self.selection_bias
        if options.top_groups < options.groups:
            by_group = scores.unflatten(-1, (options.groups, -1))
            ratings = by_group.topk(min(2, by_group.shape[-1])).values.sum(-1)
            best = ratings.topk(options.top_groups).indices
            barred = torch.full_like(ratings, -math.inf).scatter(-1, best, 0.0)
            scores = (by_group + barred[..., None]).flatten(-2)
        return scores.topk(options.top_k).indices

    def _balancing(self, scores: Tensor, chosen: Tensor, real: Tensor | None) -> AuxLoss:
        if self.options.score == "sigmoid":
            scores = scores / (scores.sum(-1, keepdim=True) + _TINY)
        share = partial(self._imbalance, (scores if real is None else scores * real).sum(0))
        return AuxLoss(group_sizes(chosen, self.options.experts, real), share, self._move_bias)

    def _imbalance(self, probabilities: Tensor, loads: Tensor) -> Tensor:
        """Experts x the sum of each one's share of the tokens times its mean probability."""
        options, loads = self.options, loads.to(probabilities.dtype)
        routed = loads.sum().clamp(min=1)
        agreement = (loads / routed * probabilities).sum() * options.top_k / routed
        return options.balance * options.experts * agreement

    def _move_bias(self, loads: Tensor) -> None:
        """Towards the experts that got less than the mean load (Wang et al., 2024)."""
        frozen = not any(weight.requires_grad for weight in self.router.parameters())
        if self.selection_bias is not None and self.options.bias_rate and not frozen:
            lacking = (loads.sum() - loads * len(loads)).sign()
            self.selection_bias.add_(lacking, alpha=self.options.bias_rate)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps the bias in float32 when the model is cast: 16 bits would round its steps away."""
        before = self.selection_bias
        super()._apply(fn, recurse)
        after = self.selection_bias
        if before is not None and after is not None and after.itemsize < 4:
            self.selection_bias = before.to(after.device, torch.float32)
        return self
