# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
import math
from typing import Any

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

_LAYER = {
    "attention_norm": "layer_norm1",
    "attention.qkv": each("self_attn.*_proj", "q", "k", "v"),
    "attention.output": "self_attn.out_proj",
    "feedforward_norm": "layer_norm2",
    "feedforward.up": "mlp.fc1",
    "feedforward.down": "mlp.fc2",
}
_FIELDS = STANDARD_FIELDS | {"norm.eps": "layer_norm_eps", "attention_dropout": "attention_dropout"}
_DEFAULTS = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "attention_dropout": 0.0}


class _TextTower(Architecture):
    constants = {"type": "decoder"}
    fields = {**_FIELDS, "vocab_size": "vocab_size", "max_length": "max_position_embeddings"}
    defaults = {
        **_DEFAULTS,
        **{"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 49408},
        **{"num_hidden_layers": 12, "num_attention_heads": 8, "max_position_embeddings": 77},
    }


class _ImageTower(Architecture):
    constants = {"type": "vit", "stem.type": "patch", "stem.bias": False, "embedding_norm": True}
    fields = {
        **_FIELDS,
        **{"image_size": "image_size", "patch_size": "patch_size", "channels": "num_channels"},
    }
    defaults = {
        **_DEFAULTS,
        **{"hidden_size": 768, "intermediate_size": 3072, "image_size": 224, "patch_size": 32},
        **{"num_hidden_layers": 12, "num_attention_heads": 12, "num_channels": 3},
    }


class Clip(Architecture):
    model_type = "clip"
    prefix = ""
    constants = {"type": "dual_encoder", **STANDARD_BLOCKS}
    fields = {"shared_dim": "projection_dim"}
    defaults = {"projection_dim": 512, "logit_scale_init_value": 2.6592}
    keys = {
        "log_scale": "logit_scale",
        "text.embedding.table": "text_model.embeddings.token_embedding",
        "text.stack.position.table": "text_model.embeddings.position_embedding",
        **layers("text.stack", "text_model.encoder.layers", _LAYER),
        "text.stack.norm": "text_model.final_layer_norm",
        "text.head.output": "text_projection",
        "image.cls.weight": "vision_model.embeddings.class_embedding",
        "image.stem.projection": "vision_model.embeddings.patch_embedding",
        "image.stack.position.table": "vision_model.embeddings.position_embedding",
        "image.norm": "vision_model.pre_layrnorm",
        **layers("image.stack", "vision_model.encoder.layers", _LAYER),
        "image.stack.norm": "vision_model.post_layernorm",
        "image.head.output": "visual_projection",
    }
    heads = {"none": HeadLayout("CLIPModel")}
    inert = r"\w+\.embeddings\.position_ids"
    tokenizer = "CLIPTokenizer"
    roles = {
        "start": "<|startoftext|>",
        **dict.fromkeys(("end", "pad", "unknown"), "<|endoftext|>"),
    }

    def options(self, config: Config) -> dict[str, Any]:
        options = super().options(config)
        options["temperature"] = max(math.exp(-config["logit_scale_init_value"]), 0.01)
        for side, key, tower in ("text", "text", _TextTower()), ("image", "vision", _ImageTower()):
            given = config.get(f"{key}_config_dict", config.get(f"{key}_config", {}))
            own = tower.options(Config(config.place, {**tower.defaults, **given}, config.holds))
            for name, value in own.items():
                shared = name in ("vocab_size", "max_length", "image_size", "channels")
                options[name if shared else f"{side}.{name}"] = value
        return options

    def to_ours(self, ours: str, weight: Tensor, config: Config) -> Tensor:
        if ours in self.keys:  # the scale and the CLS token have one axis fewer there
            return weight[None]
        return weight.flatten(1) if weight.ndim == 4 else weight
