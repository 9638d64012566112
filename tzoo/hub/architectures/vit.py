# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
import re

from torch import Tensor

from tzoo.hub.architectures.base import (
    STANDARD_BLOCKS,
    STANDARD_FIELDS,
    Architecture,
    Config,
    HeadLayout,
    each,
    layers,
)

_PATCHES = "stem.projection.weight"


class Vit(Architecture):
    model_type = "vit"
    prefix = "vit"
    constants = {"type": "vit", **STANDARD_BLOCKS, "stem.type": "patch", "cls_token": True}
    fields = {
        **STANDARD_FIELDS,
        "image_size": "image_size",
        "patch_size": "patch_size",
        "channels": "num_channels",
        "norm.eps": "layer_norm_eps",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    }
    defaults = {
        "hidden_act": "gelu",
        "num_channels": 3,
        "layer_norm_eps": 1e-12,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    }
    fixed = {"qkv_bias": True, "is_causal": False}
    keys = {
        "cls.weight": "embeddings.cls_token",
        "stem.projection": "embeddings.patch_embeddings.projection",
        "stack.position.table.weight": "embeddings.position_embeddings",
        "stack.norm": "layernorm",
        **layers(
            "stack",
            "encoder.layer",
            {
                "attention_norm": "layernorm_before",
                "attention.qkv": each("attention.attention.*", "query", "key", "value"),
                "attention.output": "attention.output.dense",
                "feedforward_norm": "layernorm_after",
                "feedforward.up": "intermediate.dense",
                "feedforward.down": "output.dense",
            },
        ),
    }
    heads = {
        "none": HeadLayout("ViTModel"),
        "classifier": HeadLayout(
            "ViTForImageClassification", {"head.output": "classifier"}, {"dropout": 0}
        ),
    }

    def renamed(self, theirs: str) -> str:
        name = super().renamed(theirs)
        if not name.startswith("layers."):
            return name
        for new, old in {  # the names of the modules, which files written from a state dict have
            "layers.": "encoder.layer.",
            "mlp.fc1": "intermediate.dense",
            "mlp.fc2": "output.dense",
        }.items():
            name = name.replace(new, old)
        return with_older_attention(name)

    def to_ours(self, ours: str, weight: Tensor, config: Config) -> Tensor:
        if weight.ndim == 3:
            return weight.flatten(0, 1)
        return weight.flatten(1) if weight.ndim == 4 else weight

    def to_theirs(self, ours: str, weight: Tensor, config: Config) -> Tensor:
        if ours == _PATCHES:
            return weight.unflatten(1, (-1, config["patch_size"], config["patch_size"]))
        return weight[None] if ours in self.keys else weight


def with_older_attention(name: str) -> str:
    """A name in a state dict of `transformers` 5, with the attention's maps named as in files."""
    maps = {
        "q": "attention.query",
        "k": "attention.key",
        "v": "attention.value",
        "o": "output.dense",
    }
    return re.sub(r"\b([qkvo])_proj", lambda found: maps[found[1]], name)
