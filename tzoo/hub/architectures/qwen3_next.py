# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
from typing import Any

from tzoo.hub.architectures.base import (
    Config,
    FlatOptions,
    Keys,
    Rows,
    by_layer,
    each,
    first_of,
    grouped_rows,
    layers,
    numbers_in,
    shortest_cycle,
)
from tzoo.hub.architectures.experts import ExpertDecoder, expert_keys, gated
from tzoo.hub.architectures.layer_types import FULL, LINEAR, layer_types, types_of
from tzoo.hub.architectures.llama import decoder_heads, decoder_keys
from tzoo.hub.architectures.qwen import Qwen2
from tzoo.hub.architectures.rotary import rotary

_GATE = "attention.modifiers.heads.output_gate.gate"
_DELTA_FIELDS = {
    "heads": "linear_num_value_heads",
    "key_heads": "linear_num_key_heads",
    "head_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv": "linear_conv_kernel_dim",
}
_DELTA_KEYS = layers(
    "stack",
    "layers",
    {
        "attention": "linear_attn",
        "attention.input": "linear_attn.in_proj_qkvz",
        "attention.gate": "linear_attn.in_proj_qkvz",
        "attention.step": "linear_attn.in_proj_ba",
        "attention.conv": "linear_attn.conv1d",
        "attention.norm": "linear_attn.norm",
        "attention.output": "linear_attn.out_proj",
    },
)


class Qwen3Next(ExpertDecoder):
    model_type = "qwen3_next"
    constants = {**ExpertDecoder.constants, "qk_norm": True, "modifiers": "output_gate"}
    choices = {**ExpertDecoder.choices, "attention.type": ("gated_delta", "dense")}
    fields = {**ExpertDecoder.fields, "qk_norm_eps": "rms_norm_eps"}
    defaults = {
        **ExpertDecoder.defaults,
        **{"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32_768},
        **{"partial_rotary_factor": 0.25, "full_attention_interval": 4},
        **{"linear_num_value_heads": 32, "linear_num_key_heads": 16, "linear_conv_kernel_dim": 4},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
        **{"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True},
        **{"decoder_sparse_step": 1, "router_aux_loss_coef": 0.001, "intermediate_size": 5632},
        **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    }
    fixed = {"attention_bias": False, "hidden_act": "silu", "is_causal": True}
    keys = decoder_keys(
        {
            _GATE: "self_attn.q_proj",
            "feedforward.router": "mlp.gate",
            "feedforward.shared.up": each("mlp.shared_expert.*_proj", "gate", "up"),
            "feedforward.shared.down": "mlp.shared_expert.down_proj",
            "feedforward.shared_gate": "mlp.shared_expert_gate",
        }
    )
    zero_centred = r"stack\.norm\.weight|.*_norm\.weight"
    heads = decoder_heads("Qwen3Next")
    spare = r"mtp\..*"
    roles = Qwen2.roles
    tokenizer = Qwen2.tokenizer

    def options(self, config: Config) -> dict[str, Any]:
        delta = {ours: config[theirs] for ours, theirs in _DELTA_FIELDS.items()}
        delta |= {"type": "gated_delta", "eps": config["rms_norm_eps"]}
        kinds = _layer_types(config)
        options = super().options(config)
        options["attention"] = shortest_cycle(["dense" if it == FULL else delta for it in kinds])
        return options if FULL in kinds else options | {"modifiers": [], "qk_norm": False}

    def position(self, config: Config) -> Any:
        return rotary(config, config["rope_theta"], config["partial_rotary_factor"])

    def feedforward(self, config: Config) -> Any:
        step, plain = config["decoder_sparse_step"], config.get("mlp_only_layers", ())
        sparse = [
            config["num_experts"] > 0 and (layer + 1) % step == 0 and layer not in plain
            for layer in config.layers("num_hidden_layers")
        ]
        mixture = self.routed(config, sum(sparse)) | {
            "normalize": config["norm_topk_prob"],
            "expert": gated(config, config["moe_intermediate_size"]),
            "shared": gated(config, config["shared_expert_intermediate_size"]),
            "shared_gate": True,
        }
        dense = gated(config, config["intermediate_size"])
        return shortest_cycle([mixture if it else dense for it in sparse])

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        delta = {key: first_of(facts, f"attention.{ours}") for ours, key in _DELTA_FIELDS.items()}
        kinds = by_layer(facts, "feedforward.type")
        own = {"experts": "num_experts", "shared.hidden": "shared_expert_intermediate_size"}
        return {
            **super().config(facts),
            **{key: size for key, size in delta.items() if size},
            **expert_keys(facts, own),
            "layer_types": types_of(facts),
            "mlp_only_layers": [layer for layer, kind in enumerate(kinds) if kind != "moe"],
            "partial_rotary_factor": first_of(facts, "position.fraction"),
        }

    def table(self, ours: str, config: Config) -> Keys:
        in_delta = ".attention." in ours and _layer_types(config)[numbers_in(ours)[0]] == LINEAR
        return _DELTA_KEYS if in_delta else super().table(ours, config)

    def rows(self, ours: str, part: int, config: Config) -> Rows | None:
        module = ours.split(".", 3)[-1].removesuffix(".weight")
        if module == _GATE or (module, part) == ("attention.qkv", 0):
            # Each head has its query and then its gate.
            heads, width = config["num_attention_heads"], config["head_dim"]
            return grouped_rows([width, width], [int(module == _GATE)], heads)
        # Each key head has its query and key, and then the values and gates of its value heads.
        groups, keys = config["linear_num_key_heads"], config["linear_key_head_dim"]
        heads = config["linear_num_value_heads"] // groups
        values = heads * config["linear_value_head_dim"]
        if module in ("attention.input", "attention.gate"):
            wanted = (0, 1, 2) if module == "attention.input" else (3,)
            return grouped_rows([keys, keys, values, values], wanted, groups)
        if module == "attention.step":
            return grouped_rows([heads, heads], (0, 1), groups)
        return super().rows(ours, part, config)


def _layer_types(config: Config) -> list[str]:
    return layer_types(config, lambda n: (n + 1) % config["full_attention_interval"] == 0, LINEAR)
