# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from tzoo.hub.architectures.base import Config, FlatOptions, HeadLayout, each, layers
from tzoo.hub.architectures.bert import CLASSIFIER, EMBEDDINGS, LAYER, Bert, masked_lm, span

_POSITIONS = "stack.position.table.weight"


def _heads(family: str) -> dict[str, HeadLayout]:
    lm = masked_lm(family, *each("lm_head.*", "dense", "layer_norm", "decoder", "bias"))
    return {
        "none": HeadLayout(f"{family}Model"),
        "lm": replace(lm, options={**lm.options, "transform": "gelu"}),
        "classifier": HeadLayout(
            f"{family}ForSequenceClassification",
            {"head.transform": "classifier.dense", "head.output": "classifier.out_proj"},
            {"transform": "tanh"},
            "classifier_dropout",
        ),
        "token_classifier": HeadLayout(
            f"{family}ForTokenClassification", CLASSIFIER, {}, "classifier_dropout"
        ),
        "span": span(family),
    }


class Roberta(Bert):
    """Its positions count from the padding id plus one. The rows before that are never read."""

    model_type = "roberta"
    prefix = "roberta"
    defaults = {**Bert.defaults, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    heads = _heads("Roberta")
    aliases = {
        "lm_head.decoder.weight": "embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    }
    spare = r"(pooler|lm_head)\..*"
    roles = {
        **{"pad": "<pad>", "unknown": "<unk>", "mask": "<mask>"},
        **{"start": "<s>", "cls": "<s>", "end": "</s>", "sep": "</s>"},
    }
    tokenizer = "RobertaTokenizer"

    def options(self, config: Config) -> dict[str, Any]:
        length = config["max_position_embeddings"] - _skipped(config)
        return super().options(config) | {"max_length": length}

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        pad = 1 if facts["pad"] is None else facts["pad"]
        rows = facts["max_length"] + pad + 1
        return super().config(facts) | {"pad_token_id": pad, "max_position_embeddings": rows}

    def to_ours(self, ours: str, weight: Tensor, config: Config) -> Tensor:
        return weight[_skipped(config) :] if ours == _POSITIONS else weight

    def to_theirs(self, ours: str, weight: Tensor, config: Config) -> Tensor:
        return F.pad(weight, (0, 0, _skipped(config), 0)) if ours == _POSITIONS else weight


class XlmRoberta(Roberta):
    model_type = "xlm-roberta"
    heads = _heads("XLMRoberta")
    tokenizer = "XLMRobertaTokenizer"


class Longformer(Roberta):
    model_type = "longformer"
    prefix = "longformer"
    constants = {
        **Roberta.constants,
        "attention.type": "longformer",
        "attention.global_tokens": 0,
        "attention.global_projections": True,
    }
    defaults = {**Roberta.defaults, "attention_window": 512}
    keys = {
        **EMBEDDINGS,
        **layers(
            "stack",
            "encoder.layer",
            {
                **LAYER,
                "attention.global_qkv": each("attention.self.*_global", "query", "key", "value"),
            },
        ),
    }
    heads = _heads("Longformer")

    def options(self, config: Config) -> dict[str, Any]:
        options, given = super().options(config), config["attention_window"]
        pattern = {
            key.removeprefix("attention."): options.pop(key)
            for key in self.constants
            if key.startswith("attention.")
        }
        windows = given if isinstance(given, list) else [given]
        windows = windows if len(set(windows)) > 1 else windows[:1]
        return options | {"attention": [pattern | {"window": window} for window in windows]}

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        return super().config(facts) | {"attention_window": facts["attention.window"]}


def _skipped(config: Config) -> int:
    return config["pad_token_id"] + 1
