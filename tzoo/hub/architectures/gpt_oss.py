# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from tzoo.hub.architectures.base import Config, FlatOptions, Keys, first_of, numbers_in
from tzoo.hub.architectures.experts import EXPERT, ExpertDecoder
from tzoo.hub.architectures.layer_types import WINDOWS, layer_types, window_keys, windowed
from tzoo.hub.architectures.llama import decoder_heads, decoder_keys
from tzoo.hub.architectures.rotary import rotary

_EXPERT_FIELDS = {"hidden": "intermediate_size", "limit": "swiglu_limit", "alpha": "swiglu_alpha"}
_USUAL_ROPE = {
    **{"rope_type": "yarn", "factor": 32.0, "truncate": False},
    "original_max_position_embeddings": 4096,
}
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # the values of the three low bits; the fourth is the sign


class GptOss(ExpertDecoder):
    model_type = "gpt_oss"
    constants = {**ExpertDecoder.constants, "bias": True, "modifiers": "sinks"}
    choices = {
        **ExpertDecoder.choices,
        "attention.type": WINDOWS,
        "feedforward.type": ("moe",),
        "feedforward.expert.type": ("clamped_gated",),
    }
    defaults = {
        **ExpertDecoder.defaults,
        **{"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5},
        **{"max_position_embeddings": 131_072, "rope_theta": 150_000.0},
        **{"num_local_experts": 128, "num_experts_per_tok": 4, "router_aux_loss_coef": 0.001},
        **{"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
    }
    synonyms = {"num_experts": "num_local_experts"}
    fixed = {**ExpertDecoder.fixed, "attention_bias": True, "hidden_act": "silu"}
    keys = decoder_keys(
        {
            "attention.modifiers.sinks.sinks.logits": "self_attn.sinks",
            "feedforward.router": "mlp.router",
            "feedforward.experts.{}.up.weight": "mlp.experts.gate_up_proj",
            "feedforward.experts.{}.up.bias": "mlp.experts.gate_up_proj_bias",
            "feedforward.experts.{}.down.weight": "mlp.experts.down_proj",
            "feedforward.experts.{}.down.bias": "mlp.experts.down_proj_bias",
        }
    )
    heads = decoder_heads("GptOss")
    experts_key = "num_local_experts"

    def options(self, config: Config) -> dict[str, Any]:
        if _is_mxfp4(config):
            config = replace(config, values={**config.values, "quantization_config": None})
        kinds = layer_types(config, lambda layer: layer % 2 == 1)
        attention = windowed(config, kinds, config["sliding_window"])
        return super().options(config) | {"attention": attention}

    def position(self, config: Config) -> Any:
        if not config.get("rope_scaling") and config.get("rope_parameters") is None:
            config = replace(config, values={**config.values, "rope_parameters": _USUAL_ROPE})
        return rotary(config, config["rope_theta"])

    def feedforward(self, config: Config) -> Any:
        expert = {ours: config[theirs] for ours, theirs in _EXPERT_FIELDS.items()}
        return self.routed(config, config["num_hidden_layers"]) | {
            **{"router_bias": True, "normalize": True},
            "expert": {"type": "clamped_gated", **expert},
        }

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        fields = {f"expert.{ours}": theirs for ours, theirs in _EXPERT_FIELDS.items()}
        fields |= {"experts": self.experts_key, "top_k": "num_experts_per_tok"}
        config = super().config(facts) | window_keys(facts)
        config |= {key: first_of(facts, f"feedforward.{ours}") for ours, key in fields.items()}
        return config | {"rope_scaling": config["rope_scaling"] or {"rope_type": "default"}}

    def stacks_experts(self, ours: str, config: Config) -> bool:
        return True

    def table(self, ours: str, config: Config) -> Keys:
        return self.keys

    def names(self, ours: str, head: str, config: Config) -> tuple[str, ...]:
        names = super().names(ours, head, config)
        if EXPERT in ours and ours.endswith(".weight") and _is_mxfp4(config):
            return f"{names[0]}_blocks", f"{names[0]}_scales"
        return names

    def joined(self, ours: str, parts: Sequence[Tensor], config: Config) -> Tensor:
        if EXPERT not in ours or len(parts) == 1:
            return super().joined(ours, parts, config)
        if any(len(part) != config[self.experts_key] for part in parts):
            raise ValueError("expected an entry for each expert")
        weight = _from_mxfp4(*(part[numbers_in(ours)[1]] for part in parts))
        return self.to_ours(ours, weight.T[None], config).contiguous()

    def to_ours(self, ours: str, weight: Tensor, config: Config) -> Tensor:
        """An expert's outputs lie along the last axis there, with gates and values in turn."""
        if EXPERT not in ours:
            return weight
        return rearrange(weight, "1 ... (n kind) -> (kind n) ...", kind=1 + (".up." in ours))

    def to_theirs(self, ours: str, weight: Tensor, config: Config) -> Tensor:
        if EXPERT not in ours:
            return weight
        return rearrange(weight, "(kind n) ... -> 1 ... (n kind)", kind=1 + (".up." in ours))


def _is_mxfp4(config: Config) -> bool:
    return config.get("quantization_config", {}).get("quant_method") == "mxfp4"


def _from_mxfp4(blocks: Tensor, exponents: Tensor) -> Tensor:
    """Each byte holds two 4-bit floats, and each block shares a power of two. bf16 holds all."""
    if blocks.dtype != torch.uint8 or blocks.shape[:-1] != exponents.shape:
        raise ValueError("expected bytes, and an exponent for each block")
    values = torch.tensor([*_FP4, *(-value for value in _FP4)], device=blocks.device)
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).int()
    return (values[codes] * torch.exp2(exponents[..., None] - 127.0)).flatten(-2).bfloat16()
