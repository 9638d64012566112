"""Each key of a config.json is changed in turn. Then tzoo refuses, or agrees with transformers."""

import json

import pytest
import torch
import transformers

import tzoo
from tests.hub.checkpoints import MODEL_TYPES, PLAINLY, assert_close, inputs_for, tiny

# Keys that only some files have, and that `transformers` reads wherever they are.
UNLISTED = {"is_causal": [True, False], "is_decoder": [True], "sliding_window": [3]}
OTHER_WORDS = {"gelu": "relu", "relu": "gelu", "gelu_new": "relu", "silu": "relu", "tanh": "relu"}
WHOLE_MODELS = [name for name in MODEL_TYPES if name.endswith(("LM", "LMHeadModel", "Generation"))]


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value // 2 if value > 1 else value + 1]
    if isinstance(value, float):
        return [value * 2 + 0.1]
    return [OTHER_WORDS[value]] if isinstance(value, str) and value in OTHER_WORDS else []


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*WHOLE_MODELS, "ViTForImageClassification", "Dinov2ForImageClassification"]
)
@torch.no_grad()
def test_every_key_is_honoured_or_refused_or_idle(name, tmp_path):
    config, file = tiny(name, tmp_path).config, tmp_path / "config.json"
    stored, inputs = json.loads(file.read_text()), inputs_for(tzoo.load(f"hf:{tmp_path}"))
    keys = [*config.to_dict(), *config.attribute_map]
    changes = {key: other_values(getattr(config, key, None)) for key in keys}
    compared, disagreeing = 0, []
    for key, values in (UNLISTED | changes).items():
        for value in values:
            file.write_text(json.dumps(stored | {key: value}))
            try:
                ours = tzoo.load(f"hf:{tmp_path}")(**inputs)
            except tzoo.TzooError:
                continue
            try:
                model = getattr(transformers, name).from_pretrained(tmp_path, **PLAINLY)
                theirs = model(**inputs).logits
            except Exception:  # it has no output to differ from
                continue
            compared += 1
            try:
                assert_close(ours, theirs)
            except AssertionError:
                disagreeing.append((key, value))
    assert not disagreeing and compared > 8
