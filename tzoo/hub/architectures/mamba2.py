# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
import math
from typing import Any

from tzoo.hub.architectures.base import (
    Architecture,
    Config,
    FlatOptions,
    HeadLayout,
    Rows,
    first_of,
    grouped_rows,
    layers,
)
from tzoo.hub.architectures.gpt_neox import GptNeoX

_PROJECTIONS = ("gate", "input", "step")  # the sections of their one matrix
_NO_LIMIT = 1e38  # options hold no infinity, and float32 little more than this


class Mamba2(Architecture):
    model_type = "mamba2"
    prefix = "backbone"
    constants = {
        "type": "decoder",
        "heads": 1,
        "attention.type": "mamba2",
        "position.type": "none",
        "feedforward.type": "none",
        "norm.type": "rms_norm",
        "norm_position": "pre",
    }
    choices = {"position.type": ("none", "rotary")}
    unread = r"(kv_)?heads|head_dim|attention_scale|position\..*"
    fields = {
        "vocab_size": "vocab_size",
        "dim": "hidden_size",
        "depth": "num_hidden_layers",
        "bias": "use_bias",
        "attention.expand": "expand",
        "attention.head_dim": "head_dim",
        "attention.state": "state_size",
        "attention.groups": "n_groups",
        "attention.conv": "conv_kernel",
        "attention.conv_bias": "use_conv_bias",
        "attention.eps": "layer_norm_epsilon",
        "norm.eps": "layer_norm_epsilon",
    }
    defaults = {
        **{"expand": 2, "head_dim": 64, "num_heads": 128, "state_size": 128, "n_groups": 8},
        **{"conv_kernel": 4, "use_conv_bias": True, "use_bias": False, "layer_norm_epsilon": 1e-5},
        **{"time_step_limit": (0.0, math.inf), "tie_word_embeddings": False},
        **{"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2},
    }
    # With `rescale_prenorm_residual`, `transformers` shrinks even the weights that it has loaded.
    fixed = {"hidden_act": "silu", "rms_norm": True, "rescale_prenorm_residual": False}
    keys = {
        "embedding.table": "embeddings",
        "stack.norm": "norm_f",
        **layers(
            "stack",
            "layers",
            {
                "attention_norm": "norm",
                "attention": "mixer",
                **{f"attention.{name}": "mixer.in_proj" for name in _PROJECTIONS},
                "attention.conv": "mixer.conv1d",
                "attention.norm": "mixer.norm",
                "attention.output": "mixer.out_proj",
            },
        ),
    }
    heads = {
        "lm": HeadLayout("Mamba2ForCausalLM", {"head.output": "lm_head"}),
        "none": HeadLayout("Mamba2Model"),
    }
    aliases = {"lm_head.weight": "embeddings.weight"}
    roles = GptNeoX.roles
    tokenizer = GptNeoX.tokenizer

    def options(self, config: Config) -> dict[str, Any]:
        if config["num_heads"] * config["head_dim"] != config["expand"] * config["hidden_size"]:
            config.refuse("num_heads", "expand x hidden_size / head_dim")
        # JSON has no infinity, so newer files spell it {"__float__": "Infinity"}.
        low, high = (
            float(end["__float__"] if isinstance(end, dict) else end)
            for end in config["time_step_limit"]
        )
        limit = None if (low, high) == (0, math.inf) else [low, min(high, _NO_LIMIT)]
        return super().options(config) | {"attention.dt_limit": limit}

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        config = super().config(facts)
        config["expand"] = max(round(config["expand"]), 1)
        config["num_heads"] = config["expand"] * config["hidden_size"] // config["head_dim"]
        if limit := first_of(facts, "attention.dt_limit"):
            config["time_step_limit"] = [float(end) for end in limit]
        return config

    def renamed(self, theirs: str) -> str:
        return super().renamed(theirs).replace("embedding.", "embeddings.")

    def rows(self, ours: str, part: int, config: Config) -> Rows | None:
        if (module := ours.split(".")[-2]) not in _PROJECTIONS:
            return None
        inner = config["expand"] * config["hidden_size"]
        sizes = inner, inner + 2 * config["n_groups"] * config["state_size"], config["num_heads"]
        return grouped_rows(sizes, [_PROJECTIONS.index(module)])
