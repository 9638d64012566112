"""Multi-token prediction, as a part of the training loss (DeepSeek-AI, 2024)."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from tzoo.blocks.context import AuxLoss
from tzoo.blocks.initialization.authored import with_authors_marked
from tzoo.blocks.layers import StandardBlock
from tzoo.blocks.limits import Few
from tzoo.blocks.linear import Linear
from tzoo.blocks.positions.base import Position
from tzoo.blocks.seeding import seeded
from tzoo.core.options import Options
from tzoo.data.base import IGNORED
from tzoo.models.base import Model
from tzoo.models.text import TextFamily
from tzoo.ops.host import on_host, upload
from tzoo.ops.tokens import Tokens


class MultiToken(Options):
    """Further layers predict the tokens after the next. They are dropped when training ends."""

    tokens: Few = 1
    """How many tokens after the next are predicted, each by one more layer."""
    weight: PositiveFloat = 0.3
    """The weight of their mean loss, beside the next token's."""

    def build(self, model: TextFamily) -> "MultiTokenLayers":
        with seeded("multi_token"):
            make = partial(MultiTokenLayers, self, model)
            layers = with_authors_marked(make) if model.users_parts else make()
            if not any(weight.is_meta for weight in layers.parameters()):
                model.initialize(layers)  # type: ignore[arg-type]
        return layers


class MultiTokenLayers(nn.Module):
    roles: ClassVar[dict[str, str]] = {"*": "hidden"}

    def __init__(self, options: MultiToken, model: TextFamily) -> None:
        super().__init__()
        self.share = options.weight / options.tokens
        self.steps = nn.ModuleList(FurtherToken(model) for _ in range(options.tokens))

    def added_to(
        self,
        next_token_loss: Callable[[], Tensor],
        model: Model,
        targets: Tensor,
        aux_losses: list[AuxLoss] | None,
    ) -> Tensor:
        """The value of `next_token_loss`, with the gradient of the further losses too."""
        losses = []

        # A hook runs within the model's call, where a sharded model has its weights gathered.
        def predict_further(stack: nn.Module, inputs: tuple[Any, ...], hidden: Tensor) -> None:
            embedded, tokens, *_ = inputs
            wanted = on_host(targets)
            # A token takes the next one's target only within a document, and not inside a prefix,
            # where it would read that target from the tokens after it.
            following = F.pad(tokens.host.position[:, 0, 1:], (0, 1))
            takes_next = following >= (model.options.prefix_length or 1)
            for step in self.steps:
                embedded = F.pad(embedded[:, 1:], (0, 0, 0, 1))
                wanted = F.pad(wanted[:, 1:], (0, 1)).where(takes_next, IGNORED)
                hidden = step(hidden, embedded, tokens, aux_losses)
                given = upload(wanted, targets.device)
                losses.append(model.read_out(lambda read, it=hidden: it, tokens, given))

        with model.get_submodule("stack").register_forward_hook(predict_further):
            loss = next_token_loss()
        further = self.share * torch.stack(losses).sum()
        return loss + (further - further.detach())


class FurtherToken(nn.Module):
    """Joins each state with the embedding of the token that it predicted, in one more layer."""

    def __init__(self, model: TextFamily) -> None:
        super().__init__()
        self.state_norm = model.norm.build(model.dim, model.bias)
        self.embedding_norm = model.norm.build(model.dim, model.bias)
        self.join = Linear(2 * model.dim, model.dim, model.bias)
        self.stack = model.build_stack(_like_the_last_layer(model), causal=True)

    def forward(
        self, hidden: Tensor, embedded: Tensor, tokens: Tokens, aux_losses: list[AuxLoss] | None
    ) -> Tensor:
        both = torch.cat([self.state_norm(hidden), self.embedding_norm(embedded)], -1)
        return self.stack(self.join(both).to(hidden.dtype), tokens, aux_losses=aux_losses)


def _like_the_last_layer(model: TextFamily) -> TextFamily:
    """One standard layer, with the mixer, positions and feed-forward of the model's last."""
    last = model.at_layer(model.depth - 1)
    # The embeddings that it reads hold any offsets already.
    position = Position() if last.position.adds_offsets else last.position
    own = {
        "attention": (last.mixer,),
        "feedforward": (last.feedforward_part,),
        "positions": (position,),
    }
    plain = {"block": StandardBlock(), "modifiers": (), "norm_position": "pre", "final_norm": True}
    single: dict[str, Any] = {"depth": 1, "layer_groups": None, "stochastic_depth": 0.0}
    if same_multipliers := model.parametrization.at_depth(model.depth, 1):
        single["parametrization"] = model.parametrization.changed(same_multipliers)
    return model.model_copy(update=own | plain | single)
