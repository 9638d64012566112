# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from tzoo.hub.architectures.base import (
    STANDARD_BLOCKS,
    Architecture,
    Config,
    FlatOptions,
    HeadLayout,
    Keys,
    each,
    first_of,
    layers,
    size_synonyms,
)
from tzoo.hub.architectures.roberta import Roberta

_LAYER = {
    "attention_norm": "self_attn_layer_norm",
    "attention.qkv": each("self_attn.*_proj", "q", "k", "v"),
    "attention.output": "self_attn.out_proj",
    "cross_attention_norm": "encoder_attn_layer_norm",
    "cross_attention.query": "encoder_attn.q_proj",
    "cross_attention.key_value": each("encoder_attn.*_proj", "k", "v"),
    "cross_attention.output": "encoder_attn.out_proj",
    "feedforward_norm": "final_layer_norm",
    "feedforward.up": "fc1",
    "feedforward.down": "fc2",
}
_DECODER_FIELDS = {
    "decoder.depth": "decoder_layers",
    "decoder.heads": "decoder_attention_heads",
    "decoder.feedforward.hidden": "decoder_ffn_dim",
}
_SKIPPED = 2  # rows at the start of a position table, which are never read


def _stack(side: str) -> Keys:
    table = {f"{side}.position.table": f"{side}.embed_positions"}
    return {**table, **layers(side, f"{side}.layers", _LAYER)}


class Bart(Architecture):
    model_type = "bart"
    prefix = "model"
    constants = {
        "type": "seq2seq",
        **STANDARD_BLOCKS,
        "norm_position": "post",
        "embedding_norm": True,
        "target_embedding_norm": True,
    }
    fields = {
        "vocab_size": "vocab_size",
        "max_length": "max_position_embeddings",
        "dim": "d_model",
        "depth": "encoder_layers",
        "heads": "encoder_attention_heads",
        "feedforward.hidden": "encoder_ffn_dim",
        "feedforward.activation": "activation_function",
        "feedforward.dropout": "activation_dropout",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "embedding_scale": "scale_embedding",
    }
    defaults = {
        **{"max_position_embeddings": 1024, "activation_function": "gelu", "init_std": 0.02},
        **{"dropout": 0.1, "attention_dropout": 0.0, "activation_dropout": 0.0},
        **{
            "classifier_dropout": 0.0,
            "_num_labels": 3,
            "scale_embedding": False,
            "tie_word_embeddings": True,
        },
        **{"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2},
        "forced_eos_token_id": 2,
    }
    synonyms = size_synonyms("d_model", "encoder_layers", "encoder_attention_heads")
    fixed = {
        **{"is_encoder_decoder": True, "tie_word_embeddings": True, "is_causal": None},
        **{"encoder_layerdrop": 0, "decoder_layerdrop": 0},
        # With these keys, early files described other models as BARTs.
        **{"normalize_before": False, "add_final_layer_norm": False, "normalize_embedding": True},
        **{"static_position_embeddings": False, "extra_pos_embeddings": _SKIPPED},
    }
    keys = {
        "embedding.table": "shared",
        "embedding.norm": "encoder.layernorm_embedding",
        "target_norm": "decoder.layernorm_embedding",
        **_stack("encoder"),
        **_stack("decoder"),
    }
    heads = {
        "lm": HeadLayout(
            "BartForConditionalGeneration", {"head.bias": "final_logits_bias"}, {"bias": True}
        ),
        "none": HeadLayout("BartModel"),
        "classifier": HeadLayout(
            "BartForSequenceClassification",
            {
                "head.transform": "classification_head.dense",
                "head.output": "classification_head.out_proj",
            },
            {"transform": "tanh"},
            "classifier_dropout",
        ),
    }
    aliases = dict.fromkeys(
        (*each("*.embed_tokens.weight", "encoder", "decoder"), "lm_head.weight"), "shared.weight"
    )
    inert = r"(en|de)coder\.version"
    optional = "final_logits_bias"
    spare = "final_logits_bias"
    roles = Roberta.roles
    tokenizer = Roberta.tokenizer

    def options(self, config: Config) -> dict[str, Any]:
        options = super().options(config)
        # Only what differs is the decoder's own, so that an override governs both stacks.
        for ours, theirs in _DECODER_FIELDS.items():
            if config[theirs] != options[ours.removeprefix("decoder.")]:
                options[ours] = config[theirs]
        init = {"init.std": config["init_std"], "init.scale_by_depth": False}
        return options | init | {"decoder_reads_source": True}

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        sizes = {theirs: first_of(facts, ours) or 1 for ours, theirs in _DECODER_FIELDS.items()}
        # Without the null, `transformers` would force an end token that the model's settings lack.
        own = {"tie_word_embeddings": True, "forced_eos_token_id": None}
        return super().config(facts) | sizes | own

    def to_ours(self, ours: str, weight: Tensor, config: Config) -> Tensor:
        if ours == "head.bias":
            return weight.flatten()
        return weight[_SKIPPED:] if ".position." in ours else weight

    def to_theirs(self, ours: str, weight: Tensor, config: Config) -> Tensor:
        if ours == "head.bias":
            return weight[None]
        return F.pad(weight, (0, 0, _SKIPPED, 0)) if ".position." in ours else weight
