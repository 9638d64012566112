# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
from dataclasses import replace
from typing import Any

from tzoo.hub.architectures.base import Config, FlatOptions, shortest_cycle
from tzoo.hub.architectures.layer_types import (
    FULL,
    SLIDING,
    WINDOWS,
    layer_types,
    types_of,
    window_keys,
    windowed,
)
from tzoo.hub.architectures.llama import RotaryDecoder, decoder_heads, decoder_keys
from tzoo.hub.architectures.rotary import rope_keys_by_layer_type, rotary_by_layer_type

_BASES = {FULL: "rope_theta", SLIDING: "rope_local_base_freq"}


class Gemma2(RotaryDecoder):
    model_type = "gemma2"
    constants = {**RotaryDecoder.constants, "block.type": "sandwich", "embedding_scale": True}
    choices = {**RotaryDecoder.choices, "attention.type": WINDOWS}
    fields = {**RotaryDecoder.fields, "feedforward.activation": "hidden_activation"}
    defaults = {
        **RotaryDecoder.defaults,
        **{"vocab_size": 256_000, "num_attention_heads": 8, "num_key_value_heads": 4},
        **{"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096},
        **{"hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 8192},
        **{"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
        **{"tie_word_embeddings": True, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2},
    }
    fixed = {**RotaryDecoder.fixed, "use_bidirectional_attention": False}
    keys = decoder_keys(
        {
            "output_norms.attention": "post_attention_layernorm",
            "feedforward_norm": "pre_feedforward_layernorm",
            "output_norms.feedforward": "post_feedforward_layernorm",
        }
    )
    zero_centred = r".*norm.*"
    heads = decoder_heads("Gemma2")
    roles = {"start": "<bos>", "end": "<eos>", "pad": "<pad>", "unknown": "<unk>", "mask": "<mask>"}
    tokenizer = "GemmaTokenizer"

    def layer_types(self, config: Config) -> list[str]:
        return layer_types(config, lambda layer: layer % 2 == 1)

    def options(self, config: Config) -> dict[str, Any]:
        cap = config["attn_logit_softcapping"]
        return super().options(config) | {
            "attention": windowed(config, self.layer_types(config), config["sliding_window"]),
            "attention_scale": config["query_pre_attn_scalar"] ** -0.5,
            "modifiers": [] if cap is None else [{"type": "softcap", "cap": cap}],
        }

    def head(self, name: str, config: Config) -> dict[str, Any]:
        cap = {"cap": config["final_logit_softcapping"]} if name == "lm" else {}
        return super().head(name, config) | cap

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        caps = {"attn": facts.get("modifiers.softcap.cap"), "final": facts.get("head.cap")}
        return {
            **super().config(facts),
            **window_keys(facts),
            **{f"{where}_logit_softcapping": cap and float(cap) for where, cap in caps.items()},
            "query_pre_attn_scalar": max(round(facts["attention_scale"] ** -2), 1),
        }


class Gemma3(Gemma2):
    model_type = "gemma3_text"
    constants = {**Gemma2.constants, "qk_norm": True}
    fields = {**Gemma2.fields, "qk_norm_eps": "rms_norm_eps"}
    defaults = {
        **Gemma2.defaults,
        **dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping")),
        **{"vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window_pattern": 6},
        **{"rope_theta": 1_000_000.0, "rope_local_base_freq": 10_000.0},
    }
    fixed = {**Gemma2.fixed, "attn_logit_softcapping": None}  # `transformers` does not apply it
    heads = decoder_heads("Gemma3Text", tags=False)
    heads["lm"] = replace(heads["lm"], class_name="Gemma3ForCausalLM")

    def layer_types(self, config: Config) -> list[str]:
        return layer_types(config, lambda n: (n + 1) % config["sliding_window_pattern"] == 0)

    def position(self, config: Config) -> Any:
        bases = {kind: config[key] for kind, key in _BASES.items()}
        positions = rotary_by_layer_type(config, bases, scaled=(FULL,))
        return shortest_cycle([positions[kind] for kind in self.layer_types(config)])

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        rope = rope_keys_by_layer_type(facts, types_of(facts), _BASES, scaled=(FULL,))
        return super().config(facts) | rope
