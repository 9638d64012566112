"""A feed-forward made of several, of which each token uses a few."""

from functools import partial
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from tzoo.blocks.context import AuxLoss, Context
from tzoo.blocks.feedforward.base import FeedForward
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.linear import Linear, mark_branch_end
from tzoo.core.errors import OptionError
from tzoo.core.options import Choice, as_written

MAX_EXPERTS = 1024


class MixtureOfExperts(FeedForward):
    """Routes each token to its top experts (Fedus et al., 2022).

    Experts have no capacity, so no token is dropped and none depends on the rest of the batch.
    Outputs are weighted by the router's probabilities, which are rescaled to sum to one if there
    are several; a single one stays as it is, or the router would get no gradient.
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

    @model_validator(mode="after")
    def _can_route(self) -> Self:
        if self.top_k > self.experts:
            raise OptionError("top_k", f"cannot exceed the {self.experts} experts")
        if self.expert.routes or self.expert.couples_batch:
            raise OptionError("expert", "must treat each token alone, as mlp and gated do")
        return self

    @property
    def couples_batch(self) -> bool:
        return self.balance > 0

    def build(self, stack: LayerOptions) -> nn.Module:
        return MoeModule(self, stack)


class MoeModule(nn.Module):
    tokenwise = True
    keeps_float = ("router",)  # it is tiny, and rounding it to int8 would change its choices

    def __init__(self, options: MixtureOfExperts, stack: LayerOptions) -> None:
        super().__init__()
        self.top_k, self.balance = options.top_k, options.balance
        self.router = Linear(stack.dim, options.experts, bias=False)
        self.experts = nn.ModuleList(options.expert.build(stack) for _ in range(options.experts))
        for expert in self.experts:
            mark_branch_end(expert, stack.dim)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if torch.compiler.is_exporting():
            return self._through_all(x, context)
        return context.eagerly(self.route, x, context)

    def route(self, x: Tensor, context: Context) -> Tensor:
        rows = x.flatten(0, -2)
        real = torch.arange(len(rows), device=x.device)
        # Rows without a batch axis are those left after skipping, which are all real.
        if context.tokens.layout is None and x.ndim == 3 and not x.is_meta:
            real = real[context.tokens.real[:, 0].expand(x.shape[:2]).flatten()]
        probabilities = self._probabilities(rows if len(real) == len(rows) else rows[real])
        gates, chosen = self._gates(probabilities)
        order = chosen.flatten().argsort(stable=True)
        sources, loads = real[order // self.top_k], self._loads(chosen)
        inputs = rows.index_select(0, sources).split(loads)
        # An idle expert still runs in training: DDP and FSDP wait for every parameter's gradient.
        outputs = [
            expert(part, context) if len(part) or torch.is_grad_enabled() else part
            for expert, part in zip(self.experts, inputs, strict=True)
        ]
        weighted = torch.cat(outputs) * gates.flatten()[order, None].to(x.dtype)
        # A checkpointed block runs again in the backward pass, and must not add its loss twice.
        if self.balance and context.aux_losses is not None and not ModuleTracker().is_bw:
            share = partial(self._imbalance, probabilities.sum(0))
            context.aux_losses.append(AuxLoss(probabilities.new_tensor(loads), share))
        return torch.zeros_like(rows).index_add_(0, sources, weighted.to(x.dtype)).view_as(x)

    def _through_all(self, x: Tensor, context: Context) -> Tensor:
        """Static shapes: every expert runs on every token, with weight 0 if it was not chosen."""
        probabilities = self._probabilities(x)
        gates, chosen = self._gates(probabilities)
        weights = torch.zeros_like(probabilities).scatter(-1, chosen, gates)
        outputs = torch.stack([expert(x, context) for expert in self.experts], -1)
        return (outputs * weights[..., None, :]).sum(-1)

    def _gates(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        gates, chosen = probabilities.topk(self.top_k)
        return gates / gates.sum(-1, keepdim=True) if self.top_k > 1 else gates, chosen

    def _probabilities(self, rows: Tensor) -> Tensor:
        """Outside autocast: in 16 bits, close experts tie and the choice flickers."""
        with torch.autocast("cpu" if rows.is_meta else rows.device.type, enabled=False):
            logits = self.router(rows.to(self.router.weight.dtype))
            return logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))

    def _loads(self, chosen: Tensor) -> list[int]:
        count = len(self.experts)
        if chosen.is_meta:  # costs are counted without data; any split has the same total
            return [(chosen.numel() + index) // count for index in range(count)]
        return chosen.flatten().bincount(minlength=count).tolist()

    def _imbalance(self, probabilities: Tensor, loads: Tensor) -> Tensor:
        """Experts x the sum of each one's share of the tokens times its mean probability."""
        routed = loads.sum().clamp(min=1)
        return (
            self.balance * len(loads) * (loads / routed * probabilities).sum() * self.top_k / routed
        )
