# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
from typing import Any

from tzoo.hub.architectures.base import (
    STANDARD_FIELDS,
    Architecture,
    Config,
    FlatOptions,
    HeadLayout,
    Keys,
    each,
    layers,
)
from tzoo.hub.architectures.rotary import SCHEMES, rope_keys, rotary

_LAYER = {
    "attention_norm": "input_layernorm",
    "attention.qkv": each("self_attn.*_proj", "q", "k", "v"),
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "attention.output": "self_attn.o_proj",
    "feedforward_norm": "post_attention_layernorm",
    "feedforward.up": each("mlp.*_proj", "gate", "up"),
    "feedforward.down": "mlp.down_proj",
}


def decoder_keys(changes: Keys) -> Keys:
    """Llama's key table, with `changes` to each layer's."""
    own = layers("stack", "layers", {**_LAYER, **changes})
    return {"embedding.table": "embed_tokens", "stack.norm": "norm", **own}


def decoder_heads(family: str, tags: bool = True) -> dict[str, HeadLayout]:
    """The heads that `transformers` gives most decoders; some have none that `tags` tokens."""
    score = {"head.output": "score"}
    tagger = HeadLayout(
        f"{family}ForTokenClassification", score, {"bias": True}, "classifier_dropout"
    )
    return {
        "lm": HeadLayout(f"{family}ForCausalLM", {"head.output": "lm_head"}),
        "none": HeadLayout(f"{family}Model"),
        "classifier": HeadLayout(f"{family}ForSequenceClassification", score, {"bias": False}),
        **({"token_classifier": tagger} if tags else {}),
    }


class RotaryDecoder(Architecture):
    """What Llama has in common with the decoders that followed it."""

    prefix = "model"
    constants = {
        "type": "decoder",
        "norm.type": "rms_norm",
        "norm_position": "pre",
        "bias": False,
    }
    choices = {
        "attention.type": ("dense",),
        "position.type": SCHEMES,
        "feedforward.type": ("gated",),
    }
    fields = {
        **STANDARD_FIELDS,
        "vocab_size": "vocab_size",
        "max_length": "max_position_embeddings",
        "kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "norm.eps": "rms_norm_eps",
        "attention_dropout": "attention_dropout",
    }
    defaults = {
        **dict.fromkeys(("num_key_value_heads", "head_dim")),
        "tie_word_embeddings": False,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "attention_dropout": 0.0,
        "classifier_dropout": 0.1,
        "rope_theta": 10_000.0,
    }
    fixed = {"attention_bias": False, "partial_rotary_factor": 1.0, "is_causal": True}
    keys = decoder_keys({})
    aliases = {"lm_head.weight": "embed_tokens.weight"}
    inert = r".*rotary_emb\.inv_freq"

    def options(self, config: Config) -> dict[str, Any]:
        own = {"position": self.position(config), "feedforward.type": "gated"}
        return own | super().options(config)

    def position(self, config: Config) -> Any:
        return rotary(config, config["rope_theta"])

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        return super().config(facts) | rope_keys(facts)


class Llama(RotaryDecoder):
    model_type = "llama"
    fields = {**RotaryDecoder.fields, "bias": "attention_bias"}
    defaults = {
        **RotaryDecoder.defaults,
        **{"attention_bias": False, "mlp_bias": False, "bos_token_id": 1, "eos_token_id": 2},
    }
    fixed = {"rope_interleaved": False, "partial_rotary_factor": 1.0, "is_causal": True}
    heads = decoder_heads("Llama")
    roles = {"start": "<s>", "end": "</s>", "unknown": "<unk>"}

    def options(self, config: Config) -> dict[str, Any]:
        if config["mlp_bias"] != config["attention_bias"]:
            config.refuse("mlp_bias", "the value of attention_bias")
        return super().options(config)

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        return super().config(facts) | {"mlp_bias": facts["bias"]}


class Mistral(Llama):
    """Llama with a sliding window."""

    model_type = "mistral"
    constants = {**Llama.constants, "attention.type": "sliding_window"}
    choices = {**Llama.choices, "attention.type": ("sliding_window",)}
    fields = {**Llama.fields, "attention.window": "sliding_window"}
    defaults = {**Llama.defaults, "num_key_value_heads": 8, "sliding_window": 4096}
    heads = decoder_heads("Mistral")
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


class Olmo2(RotaryDecoder):
    model_type = "olmo2"
    constants = {**RotaryDecoder.constants, "block.type": "reordered", "qk_norm": "full"}
    fields = {**RotaryDecoder.fields, "qk_norm_eps": "rms_norm_eps"}
    defaults = {
        **RotaryDecoder.defaults,
        **{"rms_norm_eps": 1e-5, "pad_token_id": 1, "eos_token_id": 50279},
    }
    keys = decoder_keys(
        {
            "attention_norm": "post_attention_layernorm",
            "feedforward_norm": "post_feedforward_layernorm",
        }
    )
    heads = decoder_heads("Olmo2", tags=False)
    follows_tokenizer_class = False
