"""Tiny models of `transformers` with random weights, for every architecture and head."""

import pytest
import torch
import transformers

import tzoo
from tests.hub.vocabularies import write_tokenizer
from tzoo.hub.architectures import ARCHITECTURES

VOCABULARY = 50
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_WIDE = {**_SIZES, "intermediate_size": 24}
_TEXT = {"vocab_size": VOCABULARY, "max_position_embeddings": 40}
SETTINGS = {
    "gpt2": {**_SIZES, **_TEXT, "bos_token_id": 2, "eos_token_id": 2, "pad_token_id": 0},
    "llama": {**_WIDE, **_TEXT, "num_key_value_heads": 2, "pad_token_id": 0, "rope_theta": 500.0},
    "mistral": {**_WIDE, **_TEXT, "num_key_value_heads": 1, "pad_token_id": 0, "sliding_window": 4},
    "t5": {**_SIZES, "vocab_size": VOCABULARY, "d_kv": 6, "d_ff": 24, "num_hidden_layers": 3}
    | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9}
    | {"decoder_start_token_id": 0, "num_decoder_layers": 2},
    "vit": {**_WIDE, "image_size": 12, "patch_size": 4},
    "bert": {**_WIDE, **_TEXT},
    "distilbert": {**_SIZES, **_TEXT, "hidden_dim": 24},
    "albert": {**_WIDE, **_TEXT, "embedding_size": 8, "num_hidden_layers": 4},
    "roberta": {**_WIDE, **_TEXT},
    "xlm-roberta": {**_WIDE, **_TEXT, "type_vocab_size": 1},
    "longformer": {**_WIDE, **_TEXT, "attention_window": [4, 8]},
}
MODEL_TYPES = {
    layout.class_name: architecture.model_type
    for architecture in ARCHITECTURES
    for layout in architecture.heads.values()
    if architecture.model_type in SETTINGS  # CLIP has two configs, and test_clip.py
}


def tiny(class_name, folder, **settings):
    """Saves the model in `folder`. No weight keeps its start, so that none can be mistaken."""
    kind = MODEL_TYPES.get(class_name) or settings.pop("model_type")
    if "Classification" in class_name:
        settings = {"id2label": {0: "no", 1: "yes", 2: "maybe"}} | settings
    config = transformers.AutoConfig.for_model(kind, **SETTINGS[kind] | settings)
    model = getattr(transformers, class_name)(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.3)
    model.save_pretrained(folder)
    return model


def load_or_skip(name):
    try:
        return tzoo.load(f"hf:{name}")
    except tzoo.TzooError as error:
        if "cannot be downloaded" not in str(error):
            raise
        pytest.skip(f"{name} cannot be downloaded")


def inputs_for(model):
    """For one of ours: two unpadded rows."""
    if model.options.images:
        return {"pixel_values": torch.randn(2, 3, *model.options.image_shape)}
    inputs = {"input_ids": torch.randint(3, VOCABULARY, (2, 19))}
    if model.options.token_types > 1:
        inputs["token_type_ids"] = torch.randint(2, (2, 19))
    if len(model.options.stacks) > 1:
        inputs["decoder_input_ids"] = torch.randint(3, VOCABULARY, (2, 13))
    return inputs


@torch.no_grad()
def assert_agree(ours, theirs, inputs=None):
    inputs = inputs or inputs_for(ours)
    assert_close(ours(**inputs), theirs(**inputs)[0])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def with_tokenizer(class_name, folder, tokenizer=None, **settings):
    """A tiny checkpoint that reads text. `tokenizer` holds keys of its tokenizer_config.json."""
    size = write_tokenizer(MODEL_TYPES[class_name], folder, **tokenizer or {})
    tiny(class_name, folder, vocab_size=size, **settings)
    return str(folder)
