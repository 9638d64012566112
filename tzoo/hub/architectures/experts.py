"""What the architectures with experts share."""

from typing import Any

import torch
from torch import Tensor

from tzoo.hub.architectures.base import (
    THEIR_ACTIVATIONS,
    Config,
    FlatOptions,
    Keys,
    Rows,
    each,
    first_of,
    layers,
    numbers_in,
)
from tzoo.hub.architectures.llama import RotaryDecoder

EXPERT = ".experts."
# Published files hold each expert's maps apart. A state dict of `transformers` 5 stacks them.
_APART = {
    "feedforward.experts.{}.up": each("mlp.experts.{}.*_proj", "gate", "up"),
    "feedforward.experts.{}.down": "mlp.experts.{}.down_proj",
}
_STACKED = {
    "feedforward.experts.{}.up.weight": "mlp.experts.gate_up_proj",
    "feedforward.experts.{}.down.weight": "mlp.experts.down_proj",
}


class ExpertDecoder(RotaryDecoder):
    """A decoder in which some or all feed-forwards are mixtures of experts."""

    choices = {**RotaryDecoder.choices, "feedforward.type": ("gated", "moe")}  # noqa: RUF012
    fields = {  # noqa: RUF012
        ours: theirs
        for ours, theirs in RotaryDecoder.fields.items()
        if not ours.startswith("feedforward.")
    }
    experts_key = "num_experts"

    def options(self, config: Config) -> dict[str, Any]:
        options = super().options(config)
        del options["feedforward.type"]
        return options | {"feedforward": self.feedforward(config)}

    def feedforward(self, config: Config) -> Any:
        raise NotImplementedError

    def routed(self, config: Config, mixtures: int) -> dict[str, Any]:
        """The options that every mixture has. `mixtures` counts the layers that have one."""
        top_k = config["num_experts_per_tok"]
        # Their loss is a mean over the layers, and is `top_k` where ours is 1.
        weight = config.get("router_aux_loss_coef", 0) * top_k / max(mixtures, 1)
        balance = weight if config.get("output_router_logits") else 0
        return {
            "type": "moe",
            "experts": config[self.experts_key],
            "top_k": top_k,
            "balance": balance,
        }

    def stacks_experts(self, ours: str, config: Config) -> bool:
        return self.holds(f"layers.{numbers_in(ours)[0]}.mlp.experts.down_proj", config)

    def table(self, ours: str, config: Config) -> Keys:
        if EXPERT not in ours:
            return self.keys
        return layers("stack", "layers", _STACKED if self.stacks_experts(ours, config) else _APART)

    def rows(self, ours: str, part: int, config: Config) -> Rows | None:
        if EXPERT in ours and self.stacks_experts(ours, config):
            return Rows(torch.tensor(numbers_in(ours)[1:]), config[self.experts_key])
        return None

    def to_ours(self, ours: str, weight: Tensor, config: Config) -> Tensor:
        stacked = EXPERT in ours and self.stacks_experts(ours, config)
        return weight[0] if stacked else super().to_ours(ours, weight, config)


def gated(config: Config, hidden: int) -> dict[str, Any]:
    return {"type": "gated", "hidden": hidden, "activation": config.activation("hidden_act")}


def expert_keys(facts: FlatOptions, keys: dict[str, str]) -> dict[str, Any]:
    """The config of the feed-forwards: `keys`, by option, and those that all architectures have."""
    usual = {
        "hidden": "intermediate_size",
        "expert.hidden": "moe_intermediate_size",
        "top_k": "num_experts_per_tok",
        "normalize": "norm_topk_prob",
    }
    found = {key: first_of(facts, f"feedforward.{ours}") for ours, key in (usual | keys).items()}
    named = (first_of(facts, f"feedforward.{it}") for it in ("expert.activation", "activation"))
    found["hidden_act"] = THEIR_ACTIVATIONS.get(next(filter(None, named), ""))
    return {key: value for key, value in found.items() if value is not None}
