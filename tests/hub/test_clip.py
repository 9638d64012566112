"""CLIP against a randomly initialized one of `transformers`."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

import tzoo
from tests.hub.checkpoints import assert_close
from tzoo.core.options import choose

pytestmark = pytest.mark.recent_transformers

TEXTS = ["A photo of a  CAT", "dog", "a 猫, too"]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    torch.manual_seed(0)
    folder, symbols = tmp_path_factory.mktemp("clip"), sorted(ByteLevel.alphabet())
    words = [*symbols, *(f"{s}</w>" for s in symbols), "ca", "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({w: i for i, w in enumerate(words)}, [("c", "a")])
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 20}
    ids = {"vocab_size": len(words), "bos_token_id": 513, "eos_token_id": 514}
    config = transformers.CLIPConfig(
        text_config=sizes | ids | {"hidden_size": 16},
        vision_config=sizes | {"hidden_size": 24, "image_size": 12, "patch_size": 4},
        projection_dim=10,
    )
    model = transformers.CLIPModel(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.3)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 14}, crop_size=12)
    for part in (model, tokenizer, images):
        part.save_pretrained(folder)
    return folder, model, tokenizer, images


@pytest.fixture
def photos():
    shapes = [(20, 33, 3), (40, 17, 3)]
    return [
        Image.fromarray(np.random.default_rng(0).integers(256, size=s, dtype="B")) for s in shapes
    ]


@torch.no_grad()
def test_logits_embeddings_and_loss_agree(clip):
    folder, theirs, tokenizer, _ = clip
    ours = tzoo.load(f"hf:{folder}")
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    inputs["pixel_values"] = torch.randn(3, 3, 12, 12)
    wanted = theirs(**inputs, return_loss=True)
    assert_close(ours(**inputs), wanted.logits_per_image)
    assert_close(ours(pixel_values=inputs["pixel_values"]), wanted.image_embeds)
    task = choose("task", "contrastive")
    assert_close(task.loss(ours, inputs, None) / task.count(inputs), wanted.loss)


@pytest.mark.parametrize("older", [False, True])
@torch.no_grad()
def test_zero_shot_labels_agree_from_raw_images_and_texts(clip, photos, older):
    folder, theirs, tokenizer, images = clip
    if older:  # as the published checkpoints have it
        file = folder / "preprocessor_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"size": 14, "crop_size": 12}))
    texts = tokenizer([f"a photo of a {text}" for text in TEXTS], padding=True, return_tensors="pt")
    wanted = theirs(**texts, **images(photos, return_tensors="pt")).logits_per_image.softmax(-1)
    found = tzoo.predict(f"hf:{folder}", photos, labels=TEXTS)
    shares = [[each["probabilities"][text] for text in TEXTS] for each in found]
    assert_close(torch.tensor(shares), wanted)


def test_export_is_refused_plainly(clip, tmp_path):
    with pytest.raises(tzoo.TzooError, match="dual_encoder is not exported"):
        tzoo.export(tzoo.load(f"hf:{clip[0]}"), tmp_path / "out")
