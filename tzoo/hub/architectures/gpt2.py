# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
from typing import Any

from torch import Tensor

from tzoo.hub.architectures.base import (
    STANDARD_BLOCKS,
    Architecture,
    Config,
    FlatOptions,
    HeadLayout,
    layers,
    size_synonyms,
)


class Gpt2(Architecture):
    model_type = "gpt2"
    prefix = "transformer"
    constants = {"type": "decoder", **STANDARD_BLOCKS}
    fields = {
        "vocab_size": "vocab_size",
        "max_length": "n_positions",
        "dim": "n_embd",
        "depth": "n_layer",
        "heads": "n_head",
        "feedforward.hidden": "n_inner",
        "feedforward.activation": "activation_function",
        "norm.eps": "layer_norm_epsilon",
        "dropout": "resid_pdrop",
        "attention_dropout": "attn_pdrop",
        "embedding_dropout": "embd_pdrop",
    }
    defaults = {
        "n_inner": None,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        **dict.fromkeys(("resid_pdrop", "attn_pdrop", "embd_pdrop", "classifier_dropout"), 0.1),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), 50256),
    }
    synonyms = size_synonyms("n_embd", "n_layer", "n_head") | {
        "max_position_embeddings": "n_positions"
    }
    fixed = {"scale_attn_by_inverse_layer_idx": False, "is_causal": True}
    keys = {
        "embedding.table": "wte",
        "stack.position.table": "wpe",
        "stack.norm": "ln_f",
        **layers(
            "stack",
            "h",
            {
                "attention_norm": "ln_1",
                "attention.qkv": "attn.c_attn",
                "attention.output": "attn.c_proj",
                "feedforward_norm": "ln_2",
                "feedforward.up": "mlp.c_fc",
                "feedforward.down": "mlp.c_proj",
            },
        ),
    }
    heads = {
        "lm": HeadLayout("GPT2LMHeadModel", {"head.output": "lm_head"}),
        "none": HeadLayout("GPT2Model"),
        "classifier": HeadLayout(
            "GPT2ForSequenceClassification", {"head.output": "score"}, {"bias": False, "dropout": 0}
        ),
        "token_classifier": HeadLayout(
            "GPT2ForTokenClassification", {"head.output": "classifier"}, {}, "classifier_dropout"
        ),
    }
    aliases = {"lm_head.weight": "wte.weight"}
    inert = r"h\.\d+\.attn\.(masked_)?bias"
    roles = dict.fromkeys(("start", "end", "unknown"), "<|endoftext|>")
    tokenizer = "GPT2Tokenizer"

    def options(self, config: Config) -> dict[str, Any]:
        scale = None if config.get("scale_attn_weights", True) else 1
        return super().options(config) | {"attention_scale": scale}

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        return super().config(facts) | {"scale_attn_weights": facts["attention_scale"] != 1}

    def to_ours(self, ours: str, weight: Tensor, config: Config) -> Tensor:
        return weight.t() if ".blocks." in ours else weight  # its layers keep (inputs, outputs)

    to_theirs = to_ours
