# ruff: noqa: RUF012 (Architecture declares these tables as ClassVar)
from typing import Any

from tzoo.hub.architectures.base import (
    THEIR_ACTIVATIONS,
    Config,
    FlatOptions,
    HeadLayout,
    Keys,
    each,
    first_of,
    layers,
)
from tzoo.hub.architectures.vit import Vit, with_older_attention


def _in_layers(table: Keys) -> Keys:
    return layers("stack", "encoder.layer", table)


_SWIGLU = _in_layers({"feedforward.up": "mlp.weights_in", "feedforward.down": "mlp.weights_out"})
_SWIGLU_MODULES = _in_layers(
    {"feedforward.up": each("mlp.*_proj", "gate", "up"), "feedforward.down": "mlp.down_proj"}
)


class Dinov2(Vit):
    model_type = "dinov2"
    prefix = "dinov2"
    constants = {
        **{key: value for key, value in Vit.constants.items() if key != "feedforward.type"},
        "position.type": "interpolated",
        "modifiers": "layer_scale",
    }
    choices = {"feedforward.type": ("mlp", "gated")}
    unread = r"image_size|modifiers\.layer_scale\.initial"
    fields = {
        **{ours: key for ours, key in Vit.fields.items() if not ours.startswith("feedforward.")},
        "stochastic_depth": "drop_path_rate",
    }
    defaults = {
        **Vit.defaults,
        **{"image_size": 224, "patch_size": 14, "layer_norm_eps": 1e-6, "drop_path_rate": 0.0},
        **{"mlp_ratio": 4, "use_swiglu_ffn": False, "qkv_bias": True, "layerscale_value": 1.0},
    }
    fixed = {"is_causal": False}
    keys = {
        **Vit.keys,
        **_in_layers(
            {
                "attention_norm": "norm1",
                "modifiers.attention_output.layer_scale.scale": "layer_scale1.lambda1",
                "feedforward_norm": "norm2",
                "feedforward.up": "mlp.fc1",
                "feedforward.down": "mlp.fc2",
                "modifiers.feedforward_output.layer_scale.scale": "layer_scale2.lambda1",
            }
        ),
    }
    heads = {
        "none": HeadLayout("Dinov2Model"),
        "classifier": HeadLayout(
            "Dinov2ForImageClassification",
            {"head.output": "classifier"},
            {"dropout": 0, "pooling": "cls_mean"},
        ),
    }
    spare = r"embeddings\.mask_token"

    def options(self, config: Config) -> dict[str, Any]:
        for key in ("image_size", "patch_size"):
            if not isinstance(config[key], int):
                config.refuse(key, "one number, the side of a square")
        hidden, side = int(config["hidden_size"] * config["mlp_ratio"]), config["patch_size"]
        feedforward = {
            "type": "mlp",
            "hidden": hidden,
            "activation": config.activation("hidden_act"),
        }
        if config["use_swiglu_ffn"]:
            feedforward = {"type": "gated", "hidden": (int(hidden * 2 / 3) + 7) // 8 * 8}
        return super().options(config) | {
            "image_size": config["image_size"] // side * side,
            "position.grid": config["image_size"] // side,
            "feedforward": feedforward,
            "projection.bias": None if config["qkv_bias"] else False,
            "modifiers": [{"type": "layer_scale", "initial": config["layerscale_value"]}],
        }

    def config(self, facts: FlatOptions) -> dict[str, Any]:
        gated = first_of(facts, "feedforward.type") == "gated"
        ratio = first_of(facts, "feedforward.hidden") * (1.5 if gated else 1) / facts["dim"]
        return super().config(facts) | {
            "image_size": first_of(facts, "position.grid") * facts["patch_size"],
            "hidden_act": THEIR_ACTIVATIONS[first_of(facts, "feedforward.activation")],
            "mlp_ratio": max(int(ratio), 1),
            "use_swiglu_ffn": gated,
            "qkv_bias": facts["projection.bias"] is not False,
            "layerscale_value": float(facts["modifiers.layer_scale.initial"]),
            "use_mask_token": False,
        }

    def table(self, ours: str, config: Config) -> Keys:
        if not (config["use_swiglu_ffn"] and ".feedforward." in ours):
            return self.keys
        as_modules = self.holds("encoder.layer.0.mlp.down_proj.weight", config)
        return _SWIGLU_MODULES if as_modules else _SWIGLU

    def renamed(self, theirs: str) -> str:
        return with_older_attention(super().renamed(theirs))
