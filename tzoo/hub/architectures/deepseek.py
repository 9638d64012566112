# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
import math
from dataclasses import replace
from typing import Any

import torch

from tzoo.hub.architectures.base import (
    Config,
    FlatOptions,
    Rows,
    by_layer,
    each,
    first_of,
    shortest_cycle,
)
from tzoo.hub.architectures.experts import ExpertDecoder, expert_keys, gated
from tzoo.hub.architectures.llama import decoder_heads, decoder_keys
from tzoo.hub.architectures.rotary import given_rope, mscale

_ROUTING = {"scale": "routed_scaling_factor", "groups": "n_group", "top_groups": "topk_group"}


class DeepSeekV3(ExpertDecoder):
    model_type = "deepseek_v3"
    constants = {**ExpertDecoder.constants, "projection.type": "latent", "projection.eps": 1e-6}
    fields = {
        **{ours: key for ours, key in ExpertDecoder.fields.items() if ours != "head_dim"},
        "projection.rank": "kv_lora_rank",
        "projection.query_rank": "q_lora_rank",
        "projection.rotary_dim": "qk_rope_head_dim",
        "projection.value_dim": "v_head_dim",
    }
    defaults = {
        **ExpertDecoder.defaults,
        **{"num_key_value_heads": 128, "max_position_embeddings": 4096, "rope_interleave": True},
        **{"kv_lora_rank": 512, "q_lora_rank": 1536, "v_head_dim": 128},
        **{"qk_rope_head_dim": 64, "qk_nope_head_dim": 128},
        **{"intermediate_size": 18_432, "moe_intermediate_size": 2048, "first_k_dense_replace": 3},
        **{"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8},
        **{"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True},
        **{"bos_token_id": 0, "eos_token_id": 1},
    }
    synonyms = {"num_local_experts": "n_routed_experts"}
    fixed = {
        **ExpertDecoder.fixed,
        **{"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    }
    keys = decoder_keys(
        {
            "attention.qkv.query_down": "self_attn.q_a_proj",
            "attention.qkv.query_norm": "self_attn.q_a_layernorm",
            "attention.qkv.query": "self_attn.q_b_proj",
            "attention.qkv.down": "self_attn.kv_a_proj_with_mqa",
            "attention.qkv.norm": "self_attn.kv_a_layernorm",
            "attention.qkv.up": "self_attn.kv_b_proj",
            "feedforward.router": "mlp.gate",
            "feedforward.selection_bias": "mlp.gate.e_score_correction_bias",
            "feedforward.shared.up": each("mlp.shared_experts.*_proj", "gate", "up"),
            "feedforward.shared.down": "mlp.shared_experts.down_proj",
        }
    )
    heads = decoder_heads("DeepseekV3")
    spare = r"layers\.61\..*"  # the published model's layer for multi-token prediction
    experts_key = "n_routed_experts"
    follows_tokenizer_class = False

    def options(self, config: Config) -> dict[str, Any]:
        # The published files point to DeepSeek's own code, for which `transformers` stands in.
        if all(".DeepseekV3" in name for name in config.get("auto_map", {}).values()):
            config = replace(config, values={**config.values, "auto_map": None})
        if config.get("num_key_value_heads") not in (None, config["num_attention_heads"]):
            config.refuse("num_key_value_heads", "the value of num_attention_heads")
        options, (_, rope) = super().options(config), given_rope(config)
        width = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
        longer = mscale(options["position"].get("factor", 1), rope.get("mscale_all_dim") or 0)
        scale = None if longer == 1 else longer**2 / width**0.5
        return options | {"head_dim": width, "attention_scale": scale}

    def feedforward(self, config: Config) -> Any:
        if config["n_shared_experts"] < 1:
            config.refuse("n_shared_experts", "1 or more")
        hidden = config["moe_intermediate_size"]
        mixture = {
            **self.routed(config, 1),
            **{ours: config.get(theirs, 1) for ours, theirs in _ROUTING.items()},
            **{"score": "sigmoid", "normalize": bool(config["norm_topk_prob"])},
            **{"balance": 0, "bias_rate": 0},  # `transformers` balances nothing in training
            "expert": gated(config, hidden),
            "shared": gated(config, hidden * config["n_shared_experts"]),
        }
        dense, first = gated(config, config["intermediate_size"]), config["first_k_dense_replace"]
        return shortest_cycle(
            [dense if layer < first else mixture for layer in config.layers("num_hidden_layers")]
        )

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        config = super().config(facts) | expert_keys(
            facts, _ROUTING | {"experts": self.experts_key}
        )
        shared = first_of(facts, "feedforward.shared.hidden") or 0
        config |= {
            "q_lora_rank": facts["projection.query_rank"],
            "qk_nope_head_dim": facts["head_dim"] - config["qk_rope_head_dim"],
            "first_k_dense_replace": by_layer(facts, "feedforward.type").count("gated"),
            "n_shared_experts": max(shared // config.get("moe_intermediate_size", 1), 1),
            "num_nextn_predict_layers": 0,
        }
        rope, longer = (
            config["rope_scaling"],
            (facts["attention_scale"] ** 2 * facts["head_dim"]) ** 0.25,
        )
        if (
            rope
            and rope["rope_type"] == "yarn"
            and rope["factor"] > 1
            and not math.isclose(longer, 1)
        ):
            # Other programs compute the attention factor from these two, so both are written.
            unit = mscale(rope["factor"], 1)
            total = longer * rope.setdefault("attention_factor", unit)
            rope["mscale"] = round((total - 1) / (unit - 1), 12)
            rope["mscale_all_dim"] = round((longer - 1) / (unit - 1), 12)
        return config

    def names(self, ours: str, head: str, config: Config) -> tuple[str, ...]:
        names = super().names(ours, head, config)
        if config["q_lora_rank"] is None:
            return tuple(name.replace("q_b_proj", "q_proj") for name in names)
        return names

    def rows(self, ours: str, part: int, config: Config) -> Rows | None:
        """Theirs rotates neighbouring channels at a head's end, and ours its first two halves."""
        rotated = torch.arange(config["qk_rope_head_dim"])
        if config["rope_interleave"]:
            rotated = torch.cat([rotated[::2], rotated[1::2]])
        if ours.endswith(".qkv.down.weight"):
            rank = config["kv_lora_rank"]
            order = torch.cat([torch.arange(rank), rank + rotated])
        elif ours.endswith(".qkv.query.weight"):
            plain = config["qk_nope_head_dim"]
            head = torch.cat([plain + rotated, torch.arange(plain)])
            order = (
                len(head) * torch.arange(config["num_attention_heads"])[:, None] + head
            ).flatten()
        else:
            return super().rows(ours, part, config)
        return Rows(order, len(order))
