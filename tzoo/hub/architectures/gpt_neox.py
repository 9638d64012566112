# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
from typing import Any

from tzoo.hub.architectures.base import (
    STANDARD_FIELDS,
    Architecture,
    Config,
    FlatOptions,
    HeadLayout,
    Rows,
    first_of,
    grouped_rows,
    layers,
)
from tzoo.hub.architectures.rotary import SCHEMES, rope_keys, rotary


class GptNeoX(Architecture):
    model_type = "gpt_neox"
    prefix = "gpt_neox"
    constants = {
        "type": "decoder",
        "attention.type": "dense",
        "feedforward.type": "mlp",
        "norm.type": "layer_norm",
        "norm_position": "pre",
    }
    choices = {"position.type": SCHEMES, "block.type": ("parallel", "standard")}
    fields = {
        **STANDARD_FIELDS,
        "vocab_size": "vocab_size",
        "max_length": "max_position_embeddings",
        "norm.eps": "layer_norm_eps",
        "dropout": "hidden_dropout",
        "attention_dropout": "attention_dropout",
    }
    defaults = {
        **{"hidden_act": "gelu", "max_position_embeddings": 2048, "layer_norm_eps": 1e-5},
        **{"hidden_dropout": 0.0, "attention_dropout": 0.0, "classifier_dropout": 0.1},
        **{"rotary_emb_base": 10_000.0, "rotary_pct": 0.25, "use_parallel_residual": True},
        **{"tie_word_embeddings": False, "bos_token_id": 0, "eos_token_id": 2},
    }
    fixed = {"attention_bias": True, "is_causal": True}
    keys = {
        "embedding.table": "embed_in",
        "stack.norm": "final_layer_norm",
        **layers(
            "stack",
            "layers",
            {
                "attention_norm": "input_layernorm",
                "attention.qkv": "attention.query_key_value",
                "attention.output": "attention.dense",
                "feedforward_norm": "post_attention_layernorm",
                "feedforward.up": "mlp.dense_h_to_4h",
                "feedforward.down": "mlp.dense_4h_to_h",
            },
        ),
    }
    heads = {
        "lm": HeadLayout("GPTNeoXForCausalLM", {"head.output": "embed_out"}),
        "none": HeadLayout("GPTNeoXModel"),
        "classifier": HeadLayout(
            "GPTNeoXForSequenceClassification",
            {"head.output": "score"},
            {"bias": False, "dropout": 0},
        ),
        "token_classifier": HeadLayout(
            "GPTNeoXForTokenClassification", {"head.output": "classifier"}, {}, "classifier_dropout"
        ),
    }
    aliases = {"embed_out.weight": "embed_in.weight"}
    inert = r".*rotary_emb\.inv_freq|layers\.\d+\.attention\.(masked_)?bias"
    roles = {**dict.fromkeys(("start", "end", "unknown"), "<|endoftext|>"), "pad": "<|padding|>"}
    tokenizer = "GPTNeoXTokenizer"

    def options(self, config: Config) -> dict[str, Any]:
        return super().options(config) | {
            "position": rotary(config, config["rotary_emb_base"], config["rotary_pct"]),
            "block": "parallel" if config["use_parallel_residual"] else "standard",
        }

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        rope = rope_keys(facts)
        return super().config(facts) | {
            "rotary_emb_base": rope["rope_theta"],
            "rope_scaling": rope["rope_scaling"],
            "rotary_pct": first_of(facts, "position.fraction"),
            "use_parallel_residual": facts["block.type"] == "parallel",
        }

    def renamed(self, theirs: str) -> str:
        return super().renamed(theirs).replace("lm_head.", "embed_out.")

    def rows(self, ours: str, part: int, config: Config) -> Rows | None:
        if ".qkv." not in ours:
            return None
        heads = config["num_attention_heads"]  # each has its query, key and value side by side
        return grouped_rows([config["hidden_size"] // heads] * 3, (0, 1, 2), heads)
