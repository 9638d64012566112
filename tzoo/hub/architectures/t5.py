# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
from typing import Any

from tzoo.hub.architectures.base import (
    ACTIVATIONS,
    THEIR_ACTIVATIONS,
    Architecture,
    Config,
    FlatOptions,
    HeadLayout,
    Keys,
    each,
    layers,
    size_synonyms,
)


def _stack(ours: str, side: str) -> Keys:
    last = f"layer.{2 if side == 'decoder' else 1}"
    layer = {
        "attention_norm": "layer.0.layer_norm",
        "attention.qkv": each("layer.0.SelfAttention.*", "q", "k", "v"),
        "attention.output": "layer.0.SelfAttention.o",
        "cross_attention_norm": "layer.1.layer_norm",
        "cross_attention.query": "layer.1.EncDecAttention.q",
        "cross_attention.key_value": each("layer.1.EncDecAttention.*", "k", "v"),
        "cross_attention.output": "layer.1.EncDecAttention.o",
        "feedforward_norm": f"{last}.layer_norm",
        "feedforward.up": f"{last}.DenseReluDense.wi",
        "feedforward.down": f"{last}.DenseReluDense.wo",
    }
    return {
        "embedding.table": "shared",
        f"{ours}.position.table": f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{ours}.norm": f"{side}.final_layer_norm",
        **layers(ours, f"{side}.block", layer),
    }


class T5Encoder(Architecture):
    model_type = "t5"
    prefix = "transformer"
    constants = {
        "type": "encoder",
        "attention.type": "dense",
        "position.type": "relative",
        "norm.type": "rms_norm",
        "norm_position": "pre",
        "attention_scale": 1.0,
        "bias": False,
    }
    fields = {
        "vocab_size": "vocab_size",
        "dim": "d_model",
        "depth": "num_layers",
        "heads": "num_heads",
        "head_dim": "d_kv",
        "position.buckets": "relative_attention_num_buckets",
        "position.max_distance": "relative_attention_max_distance",
        "norm.eps": "layer_norm_epsilon",
        "dropout": "dropout_rate",
        "feedforward.hidden": "d_ff",
    }
    defaults = {
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "layer_norm_epsilon": 1e-6,
        "dropout_rate": 0.1,
        "classifier_dropout": 0.0,
        "num_decoder_layers": None,
        "feed_forward_proj": "relu",
        "tie_word_embeddings": True,
        **{"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0},
    }
    synonyms = size_synonyms("d_model", "num_layers", "num_heads") | {"head_dim": "d_kv"}
    fixed = {"is_causal": None}
    keys = _stack("stack", "encoder")
    heads = {
        "none": HeadLayout("T5EncoderModel"),
        "token_classifier": HeadLayout(
            "T5ForTokenClassification",
            {"head.output": "classifier"},
            {"bias": True},
            "classifier_dropout",
        ),
    }
    aliases = dict.fromkeys(
        (*each("*.embed_tokens.weight", "encoder", "decoder"), "lm_head.weight"), "shared.weight"
    )
    inert = r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"
    roles = {"pad": "<pad>", "end": "</s>", "unknown": "<unk>"}
    tokenizer = "T5Tokenizer"

    def options(self, config: Config) -> dict[str, Any]:
        kind = config["feed_forward_proj"]
        gated = kind.startswith("gated-")
        if config.get("is_gated_act", gated) != gated:
            config.refuse("is_gated_act", f"{gated}, as feed_forward_proj says")
        named = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        if (activation := config.get("dense_act_fn", named)) not in ACTIVATIONS:
            config.activation("dense_act_fn" if activation != named else "feed_forward_proj")
        return {
            "feedforward.type": "gated" if gated else "mlp",
            "feedforward.activation": ACTIVATIONS[activation],
            "feedforward.dropout": config["dropout_rate"],
        } | super().options(config)

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        activation = THEIR_ACTIVATIONS.get(str(facts.get("feedforward.activation")), "relu")
        kind = "gated-" * (facts["feedforward.type"] == "gated") + activation
        own = {"feed_forward_proj": kind, "dense_act_fn": activation}
        return {"d_ff": 1} | super().config(facts) | own  # a user's feed-forward may state no width

    def names(self, ours: str, head: str, config: Config) -> tuple[str, ...]:
        names = super().names(ours, head, config)
        if ".feedforward.up." in ours and config["feed_forward_proj"].startswith("gated-"):
            return each(names[0].replace(".wi.", ".wi_*."), "0", "1")
        return names


class T5(T5Encoder):
    prefix = ""
    constants = {**T5Encoder.constants, "type": "seq2seq"}
    fixed = {**T5Encoder.fixed, "is_encoder_decoder": True}
    keys = {**_stack("encoder", "encoder"), **_stack("decoder", "decoder")}
    heads = {
        "lm": HeadLayout("T5ForConditionalGeneration", {"head.output": "lm_head"}),
        "none": HeadLayout("T5Model"),
    }

    def options(self, config: Config) -> dict[str, Any]:
        options, depth = super().options(config), config["num_decoder_layers"]
        return options if depth in (None, options["depth"]) else options | {"decoder.depth": depth}

    def head(self, name: str, config: Config) -> dict[str, Any]:
        options = super().head(name, config)
        if name != "lm":
            return options
        # Older configs scale outputs only if weights are tied. Newer ones say so, and claim a tie.
        scaled = config.get("scale_decoder_outputs", options["tied"])
        if options["tied"] and config.get("scale_decoder_outputs") is not None:
            options["tied"] = not config.holds("lm_head.weight")
        return options | {"scale": config["d_model"] ** -0.5 if scaled else 1}

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        return super().config(facts) | {
            "num_decoder_layers": facts["decoder.depth"],
            "scale_decoder_outputs": facts.get("head.scale") != 1,
        }
