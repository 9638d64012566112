# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
from typing import Any

from tzoo.hub.architectures.base import (
    STANDARD_FIELDS,
    Architecture,
    Config,
    FlatOptions,
    HeadLayout,
    each,
    layers,
)


def _heads(family: str) -> dict[str, HeadLayout]:
    score = {"head.output": "score"}
    return {
        "lm": HeadLayout(f"{family}ForCausalLM", {"head.output": "lm_head"}),
        "none": HeadLayout(f"{family}Model"),
        "classifier": HeadLayout(f"{family}ForSequenceClassification", score, {"bias": False}),
        "token_classifier": HeadLayout(
            f"{family}ForTokenClassification", score, {"bias": True}, "classifier_dropout"
        ),
    }


class Llama(Architecture):
    model_type = "llama"
    prefix = "model"
    constants = {
        "type": "decoder",
        "attention.type": "dense",
        "position.type": "rotary",
        "feedforward.type": "gated",
        "norm.type": "rms_norm",
        "norm_position": "pre",
    }
    fields = {
        **STANDARD_FIELDS,
        "vocab_size": "vocab_size",
        "max_length": "max_position_embeddings",
        "kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "norm.eps": "rms_norm_eps",
        "attention_dropout": "attention_dropout",
        "position.base": "rope_theta",
        "bias": "attention_bias",
    }
    defaults = {
        **dict.fromkeys(("num_key_value_heads", "head_dim")),
        **dict.fromkeys(("attention_bias", "mlp_bias", "tie_word_embeddings"), False),
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "attention_dropout": 0.0,
        "classifier_dropout": 0.1,
        "rope_theta": 10_000.0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    fixed = {"rope_interleaved": False, "partial_rotary_factor": 1.0, "is_causal": True}
    keys = {
        "embedding.table": "embed_tokens",
        "stack.norm": "norm",
        **layers(
            "stack",
            "layers",
            {
                "attention_norm": "input_layernorm",
                "attention.qkv": each("self_attn.*_proj", "q", "k", "v"),
                "attention.output": "self_attn.o_proj",
                "feedforward_norm": "post_attention_layernorm",
                "feedforward.up": each("mlp.*_proj", "gate", "up"),
                "feedforward.down": "mlp.down_proj",
            },
        ),
    }
    heads = _heads("Llama")
    aliases = {"lm_head.weight": "embed_tokens.weight"}
    inert = r".*rotary_emb\.inv_freq"
    roles = {"start": "<s>", "end": "</s>", "unknown": "<unk>"}

    def options(self, config: Config) -> dict[str, Any]:
        options = super().options(config)
        if config["mlp_bias"] != config["attention_bias"]:
            config.refuse("mlp_bias", "the value of attention_bias")
        for key in ("rope_scaling", "rope_parameters"):
            rope = config.get(key, {})
            kind = rope.get("rope_type", rope.get("type", "default"))
            if kind != "default" or rope.get("partial_rotary_factor", 1) != 1:
                config.refuse(key, "rotary positions without scaling")
            options["position.base"] = rope.get("rope_theta", options["position.base"])
        return options

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        return super().config(facts) | {"mlp_bias": facts["bias"]}


class Mistral(Llama):
    """Llama with a sliding window."""

    model_type = "mistral"
    constants = {**Llama.constants, "attention.type": "sliding_window"}
    fields = {**Llama.fields, "attention.window": "sliding_window"}
    defaults = {**Llama.defaults, "num_key_value_heads": 8, "sliding_window": 4096}
    heads = _heads("Mistral")
    follows_tokenizer_class = False

    def options(self, config: Config) -> dict[str, Any]:
        options = super().options(config) | {"bias": False}
        windowed = options["attention.window"] is not None
        if windowed and set(config.get("layer_types", ())) - {"sliding_attention"}:
            config.refuse("layer_types", "one window for all layers")
        if not windowed:
            del options["attention.window"]
            options["attention.type"] = "dense"
        return options
