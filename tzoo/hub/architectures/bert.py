# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
from typing import Any

from tzoo.hub.architectures.base import (
    STANDARD_BLOCKS,
    STANDARD_FIELDS,
    Architecture,
    Config,
    FlatOptions,
    HeadLayout,
    each,
    layers,
    size_synonyms,
)

CLASSIFIER = {"head.output": "classifier"}
EMBEDDINGS = {
    "embedding.table": "embeddings.word_embeddings",
    "embedding.types": "embeddings.token_type_embeddings",
    "embedding.norm": "embeddings.LayerNorm",
    "stack.position.table": "embeddings.position_embeddings",
}
LAYER = {
    "attention.qkv": each("attention.self.*", "query", "key", "value"),
    "attention.output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "feedforward.up": "intermediate.dense",
    "feedforward.down": "output.dense",
    "feedforward_norm": "output.LayerNorm",
}


def masked_lm(family: str, transform: str, norm: str, output: str, bias: str) -> HeadLayout:
    keys = {"head.transform": transform, "head.norm": norm, "head.output": output}
    return HeadLayout(f"{family}ForMaskedLM", keys | {"head.bias": bias}, {"bias": True})


def span(family: str, dropout: str | None = None) -> HeadLayout:
    options = {} if dropout else {"dropout": 0.0}
    return HeadLayout(
        f"{family}ForQuestionAnswering", {"head.output": "qa_outputs"}, options, dropout
    )


class Bert(Architecture):
    model_type = "bert"
    prefix = "bert"
    constants = {
        "type": "encoder",
        **STANDARD_BLOCKS,
        "norm_position": "post",
        "embedding_norm": True,
    }
    fields = {
        **STANDARD_FIELDS,
        "vocab_size": "vocab_size",
        "max_length": "max_position_embeddings",
        "token_types": "type_vocab_size",
        "norm.eps": "layer_norm_eps",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    }
    defaults = {
        "hidden_act": "gelu",
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
    }
    fixed = {"is_decoder": False, "is_causal": False, "position_embedding_type": "absolute"}
    keys = {**EMBEDDINGS, **layers("stack", "encoder.layer", LAYER)}
    heads = {
        "none": HeadLayout("BertModel"),
        "lm": masked_lm(
            "Bert",
            *each("cls.predictions.*", "transform.dense", "transform.LayerNorm", "decoder", "bias"),
        ),
        "classifier": HeadLayout(
            "BertForSequenceClassification",
            {"head.transform": "pooler.dense", **CLASSIFIER},
            {"transform": "tanh"},
            "classifier_dropout",
        ),
        "token_classifier": HeadLayout(
            "BertForTokenClassification", CLASSIFIER, {}, "classifier_dropout"
        ),
        "span": span("Bert"),
    }
    aliases = {
        "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }
    spare = r"(pooler|cls)\..*"
    roles = {"pad": "[PAD]", "unknown": "[UNK]", "mask": "[MASK]", "cls": "[CLS]", "sep": "[SEP]"}
    tokenizer = "BertTokenizer"

    def options(self, config: Config) -> dict[str, Any]:
        return super().options(config) | {"init.scale_by_depth": False}

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        return super().config({**facts, "token_types": facts["token_types"] or 2})

    def head(self, name: str, config: Config) -> dict[str, Any]:
        activation = config.activation(self.fields["feedforward.activation"])
        own = {"transform": activation} if name == "lm" else {}
        return own | super().head(name, config)


class DistilBert(Bert):
    model_type = "distilbert"
    prefix = "distilbert"
    constants = {**Bert.constants, "norm.eps": 1e-12, "token_types": 0}
    fields = {
        "vocab_size": "vocab_size",
        "max_length": "max_position_embeddings",
        "dim": "dim",
        "depth": "n_layers",
        "heads": "n_heads",
        "feedforward.hidden": "hidden_dim",
        "feedforward.activation": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
    }
    synonyms = size_synonyms("dim", "n_layers", "n_heads")
    defaults = {
        "activation": "gelu",
        "dropout": 0.1,
        "attention_dropout": 0.1,
        "seq_classif_dropout": 0.2,
        "qa_dropout": 0.1,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
    }
    keys = {
        **EMBEDDINGS,
        **layers(
            "stack",
            "transformer.layer",
            {
                "attention.qkv": each("attention.*_lin", "q", "k", "v"),
                "attention.output": "attention.out_lin",
                "attention_norm": "sa_layer_norm",
                "feedforward.up": "ffn.lin1",
                "feedforward.down": "ffn.lin2",
                "feedforward_norm": "output_layer_norm",
            },
        ),
    }
    heads = {
        "none": HeadLayout("DistilBertModel"),
        "lm": masked_lm(
            "DistilBert", *each("vocab_*", "transform", "layer_norm", "projector", "projector.bias")
        ),
        "classifier": HeadLayout(
            "DistilBertForSequenceClassification",
            {"head.transform": "pre_classifier", **CLASSIFIER},
            {"transform": "relu"},
            "seq_classif_dropout",
        ),
        "token_classifier": HeadLayout("DistilBertForTokenClassification", CLASSIFIER),
        "span": span("DistilBert", "qa_dropout"),
    }
    aliases = {"vocab_projector.weight": "embeddings.word_embeddings.weight"}
    spare = r"vocab_.*"


class Albert(Bert):
    model_type = "albert"
    prefix = "albert"
    fields = {**Bert.fields, "embedding_dim": "embedding_size", "layer_groups": "num_hidden_groups"}
    defaults = {
        **Bert.defaults,
        "hidden_act": "gelu_new",
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "classifier_dropout_prob": 0.1,
        "num_hidden_groups": 1,
    }
    fixed = {**Bert.fixed, "inner_group_num": 1}
    constants = {**Bert.constants, "embedding_projection": True}
    keys = {
        **EMBEDDINGS,
        "embedding.projection": "encoder.embedding_hidden_mapping_in",
        **layers(
            "stack",
            "encoder.albert_layer_groups",
            {
                "attention.qkv": each("albert_layers.0.attention.*", "query", "key", "value"),
                "attention.output": "albert_layers.0.attention.dense",
                "attention_norm": "albert_layers.0.attention.LayerNorm",
                "feedforward.up": "albert_layers.0.ffn",
                "feedforward.down": "albert_layers.0.ffn_output",
                "feedforward_norm": "albert_layers.0.full_layer_layer_norm",
            },
        ),
    }
    heads = {
        "none": HeadLayout("AlbertModel"),
        "lm": masked_lm("Albert", *each("predictions.*", "dense", "LayerNorm", "decoder", "bias")),
        "classifier": HeadLayout(
            "AlbertForSequenceClassification",
            {"head.transform": "pooler", **CLASSIFIER},
            {"transform": "tanh"},
            "classifier_dropout_prob",
        ),
        "token_classifier": HeadLayout(
            "AlbertForTokenClassification", CLASSIFIER, {}, "classifier_dropout_prob"
        ),
        "span": span("Albert"),
    }
    aliases = {
        "predictions.decoder.weight": "embeddings.word_embeddings.weight",
        "predictions.decoder.bias": "predictions.bias",
    }
    spare = r"(pooler|predictions|sop_classifier)\..*"
    roles = {**Bert.roles, "pad": "<pad>", "unknown": "<unk>", "start": "[CLS]", "end": "[SEP]"}
    tokenizer = "AlbertTokenizer"
