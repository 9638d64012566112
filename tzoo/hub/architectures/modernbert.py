# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
from typing import Any

from tzoo.hub.architectures.base import (
    STANDARD_FIELDS,
    THEIR_ACTIVATIONS,
    Architecture,
    Config,
    FlatOptions,
    HeadLayout,
    layers,
    shortest_cycle,
)
from tzoo.hub.architectures.bert import CLASSIFIER, Bert
from tzoo.hub.architectures.layer_types import (
    FULL,
    SLIDING,
    WINDOWS,
    layer_types,
    types_of,
    window_keys,
    windowed,
)
from tzoo.hub.architectures.rotary import SCHEMES, rope_keys_by_layer_type, rotary_by_layer_type

_BASES = {FULL: "global_rope_theta", SLIDING: "local_rope_theta"}
_BIASES = ("mlp_bias", "norm_bias", "classifier_bias")
_TRANSFORM = {"head.transform": "head.dense", "head.norm": "head.norm"}


def _classifier(kind: str) -> HeadLayout:
    keys, options = _TRANSFORM | CLASSIFIER, {"norm": True, "bias": True}
    return HeadLayout(f"ModernBertFor{kind}", keys, options, "classifier_dropout")


class ModernBert(Architecture):
    model_type = "modernbert"
    prefix = "model"
    constants = {
        "type": "encoder",
        "feedforward.type": "gated",
        "norm.type": "layer_norm",
        "norm_position": "pre",
        "block.first_norm": False,
        "embedding_norm": True,
    }
    choices = {"attention.type": WINDOWS, "position.type": SCHEMES}
    fields = {
        **STANDARD_FIELDS,
        "feedforward.activation": "hidden_activation",
        "feedforward.dropout": "mlp_dropout",
        "vocab_size": "vocab_size",
        "max_length": "max_position_embeddings",
        "norm.eps": "norm_eps",
        "bias": "attention_bias",
        "attention_dropout": "attention_dropout",
        "embedding_dropout": "embedding_dropout",
    }
    defaults = {
        **dict.fromkeys(("attention_bias", *_BIASES), False),
        **dict.fromkeys(("attention_dropout", "embedding_dropout", "mlp_dropout"), 0.0),
        **{"hidden_activation": "gelu", "max_position_embeddings": 8192, "norm_eps": 1e-5},
        **{"local_attention": 128, "global_attn_every_n_layers": 3},
        **{"global_rope_theta": 160_000.0, "local_rope_theta": 10_000.0},
        **{"classifier_activation": "gelu", "classifier_pooling": "cls", "classifier_dropout": 0.0},
        **{"decoder_bias": True, "tie_word_embeddings": True},
        **{"pad_token_id": 50283, "bos_token_id": 50281, "eos_token_id": 50282},
    }
    fixed = {"is_causal": False, "partial_rotary_factor": 1.0}
    keys = {
        "embedding.table": "embeddings.tok_embeddings",
        "embedding.norm": "embeddings.norm",
        "stack.norm": "final_norm",
        **layers(
            "stack",
            "layers",
            {
                "attention_norm": "attn_norm",
                "attention.qkv": "attn.Wqkv",
                "attention.output": "attn.Wo",
                "feedforward_norm": "mlp_norm",
                "feedforward.up": "mlp.Wi",
                "feedforward.down": "mlp.Wo",
            },
        ),
    }
    heads = {
        "none": HeadLayout("ModernBertModel"),
        "lm": HeadLayout(
            "ModernBertForMaskedLM",
            _TRANSFORM | {"head.output": "decoder", "head.bias": "decoder.bias"},
        ),
        "classifier": _classifier("SequenceClassification"),
        "token_classifier": _classifier("TokenClassification"),
        "span": _classifier("QuestionAnswering"),
    }
    aliases = {"decoder.weight": "embeddings.tok_embeddings.weight"}
    roles = Bert.roles
    follows_tokenizer_class = False

    def options(self, config: Config) -> dict[str, Any]:
        for key in _BIASES:
            if config[key] != config["attention_bias"]:
                config.refuse(key, "the value of attention_bias")
        kinds = layer_types(config, lambda n: n % config["global_attn_every_n_layers"] == 0)
        window = 2 * config.get("sliding_window", 0) or config["local_attention"]
        bases = {kind: config[key] for kind, key in _BASES.items()}
        positions = rotary_by_layer_type(config, bases, scaled=(*_BASES,))
        return super().options(config) | {
            "attention": windowed(config, kinds, window),
            "position": shortest_cycle([positions[kind] for kind in kinds]),
        }

    def head(self, name: str, config: Config) -> dict[str, Any]:
        options = super().head(name, config)
        if name != "none":
            options["transform"] = config.activation("classifier_activation")
        if name == "lm":
            options["bias"] = config["decoder_bias"]
        if name == "classifier":
            if config["classifier_pooling"] not in ("cls", "mean"):
                config.refuse("classifier_pooling", "cls or mean")
            # Its first token keeps to the windows, where that of `cls` would be global.
            options["pooling"] = "first" if config["classifier_pooling"] == "cls" else "mean"
        return options

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        kinds = types_of(facts)
        return {
            **super().config(facts),
            **window_keys(facts, "local_attention"),
            **rope_keys_by_layer_type(facts, kinds, _BASES, scaled=(*_BASES,)),
            **dict.fromkeys(_BIASES, facts["bias"]),
            "global_attn_every_n_layers": [*kinds, FULL].index(FULL, 1),
            "classifier_activation": THEIR_ACTIVATIONS[facts.get("head.transform") or "gelu"],
            "classifier_pooling": "mean" if facts.get("head.pooling") == "mean" else "cls",
            "decoder_bias": facts["head.type"] != "lm" or facts["head.bias"],
        }
