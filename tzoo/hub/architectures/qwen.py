# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
from typing import Any

from tzoo.hub.architectures.base import Config, FlatOptions
from tzoo.hub.architectures.layer_types import SLIDING, WINDOWS, layer_types, window_keys, windowed
from tzoo.hub.architectures.llama import RotaryDecoder, decoder_heads


class Qwen2(RotaryDecoder):
    model_type = "qwen2"
    constants = {**RotaryDecoder.constants, "projection.bias": True}
    choices = {**RotaryDecoder.choices, "attention.type": WINDOWS}
    defaults = {
        **RotaryDecoder.defaults,
        **{"num_key_value_heads": 32, "max_position_embeddings": 32_768},
        **{"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
    }
    fixed = {"partial_rotary_factor": 1.0, "is_causal": True, "dual_chunk_attention_config": None}
    heads = decoder_heads("Qwen2")
    roles = dict.fromkeys(("end", "pad", "unknown"), "<|endoftext|>")
    tokenizer = "Qwen2Tokenizer"
    imposes_tokenizer = True

    def options(self, config: Config) -> dict[str, Any]:
        window = config["sliding_window"] if config["use_sliding_window"] else None
        kinds = layer_types(config, lambda n: window is None or n < config["max_window_layers"])
        return super().options(config) | {"attention": windowed(config, kinds, window)}

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        keys = window_keys(facts)
        if SLIDING in (kinds := keys["layer_types"]):
            keys |= {"use_sliding_window": True, "max_window_layers": kinds.index(SLIDING)}
        return super().config(facts) | keys


class Qwen3(Qwen2):
    model_type = "qwen3"
    constants = {**RotaryDecoder.constants, "qk_norm": True}
    fields = {**Qwen2.fields, "qk_norm_eps": "rms_norm_eps"}
    defaults = {**Qwen2.defaults, "head_dim": 128}
    fixed = {**Qwen2.fixed, "attention_bias": False}
    heads = decoder_heads("Qwen3")
    imposes_tokenizer = False
