"""Tokenizers and image preprocessing, in and out, against `transformers`."""

import json
import pickle
from hashlib import sha256

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

import tzoo
from tests.hub.checkpoints import tiny, with_tokenizer

TEXTS = ["Héllo, wörld!  Hello 未来", " the cat's [new] hats", "", "a <mask> [SEP]<s>"]
STRIPPING = {"__type": "AddedToken", "content": "<mask>", "lstrip": True}


def write_wordpiece(folder):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "Hello", "world", "the", "cat"]
    (folder / "vocab.txt").write_text("\n".join([*pieces, "hat", "##s", ",", "未"]), "utf-8")
    (folder / "added_tokens.json").write_text('{"[new]": 14}')


def write_bpe(folder):
    trained = tokenizers.ByteLevelBPETokenizer()
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>"]
    trained.train_from_iterator(TEXTS, 280, 1, show_progress=False, special_tokens=specials)
    trained.save_model(str(folder))


@pytest.mark.parametrize(
    ("name", "write", "settings"),
    [
        ("BertModel", write_wordpiece, {}),
        ("DistilBertModel", write_wordpiece, {"do_lower_case": False}),
        ("GPT2Model", write_bpe, {}),
        ("GPT2Model", write_bpe, {"add_bos_token": True}),
        ("GPT2Model", write_bpe, {"additional_special_tokens": ["<mask>"]}),
        ("RobertaModel", write_bpe, {"mask_token": STRIPPING}),
        ("RobertaModel", write_bpe, {"split_special_tokens": True}),
        ("RobertaModel", write_bpe, {"add_prefix_space": True}),
    ],
)
def test_a_bare_vocabulary_tokenizes_as_in_transformers_and_exports(
    name, write, settings, tmp_path
):
    tiny(name, tmp_path)
    write(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    model = tzoo.load(f"hf:{tmp_path}")
    tzoo.export(model, tmp_path / "out")
    again = tzoo.load(f"hf:{tmp_path / 'out'}").tokenizer
    for folder in (tmp_path, tmp_path / "out"):
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        for ours in (model.tokenizer, again):
            assert [ours.encode(text) for text in TEXTS] == theirs(TEXTS)["input_ids"]
            assert ours.encode(*TEXTS[:2]) == theirs(*TEXTS[:2])["input_ids"]
            assert (ours.pad_id, ours.mask_id) == (theirs.pad_token_id, theirs.mask_token_id)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 12},
        {"size": {"height": 12, "width": 12}, "resample": 3, "image_mean": [0.4, 0.5, 0.6]},
        {"size": {"shortest_edge": 16}, "do_center_crop": True, "crop_size": 12},
        {"size": 12, "do_normalize": False, "rescale_factor": 0.002},
        {"image_processor_type": "DeiTImageProcessor", "size": 16, "crop_size": 12},
        {"image_processor_type": "BitImageProcessorFast", "size": 16, "crop_size": 12},
    ],
)
@pytest.mark.recent_transformers
def test_images_are_preprocessed_as_in_transformers(settings, tmp_path):
    tiny("ViTModel", tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 45, 3), dtype="uint8"))
    model = tzoo.load(f"hf:{tmp_path}")
    tzoo.export(model, tmp_path / "out")
    for folder in (tmp_path, tmp_path / "out"):
        named = json.loads((folder / "preprocessor_config.json").read_text())
        kind = named.get("image_processor_type", "ViTImageProcessor").removesuffix("Fast")
        theirs = getattr(transformers, f"{kind}Pil").from_pretrained(folder)
        expected = theirs(image, return_tensors="pt").pixel_values[0]
        torch.testing.assert_close(model.preprocess(image), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": {"height": 8, "width": 12}},
        {"size": {"shortest_edge": 12, "longest_edge": 12}},
        {"image_processor_type": "ConvNextImageProcessor"},
        {"do_resize": False, "do_center_crop": True},
        {"do_pad": True, "pad_size": {"height": 12, "width": 12}},
    ],
)
def test_preprocessing_that_would_not_be_honoured_is_refused(settings, tmp_path):
    tiny("ViTModel", tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(tzoo.TzooError, match=rf"preprocessor_config\.json: {next(iter(settings))}"):
        tzoo.load(f"hf:{tmp_path}")


def test_a_vocabulary_whose_rules_are_code_is_not_read_by_other_rules(tmp_path, caplog):
    tiny("BertModel", tmp_path)
    write_wordpiece(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    assert tzoo.load(f"hf:{tmp_path}").tokenizer is None
    assert "BertJapaneseTokenizer" in caplog.text


def test_format_1_keeps_the_files_own_rules_and_special_tokens_as_text(tmp_path):
    tokenizer = tzoo.load(f"hf:{with_tokenizer('T5Model', tmp_path)}").tokenizer
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    content = json.dumps([json.loads(backend.to_str()), tokenizer.roles], sort_keys=True)
    earlier = pickle.loads(pickle.dumps(tokenizer)).as_format_1()
    assert earlier.fingerprint == sha256(content.encode()).hexdigest()[:16] != tokenizer.fingerprint
    assert earlier.encode("a  cat ") == backend.encode("a  cat ").ids != tokenizer.encode("a  cat ")
    assert earlier.end_id not in earlier.encode("</s>", framed=False)
    assert tokenizer.encode("</s>", framed=False) == [tokenizer.end_id]


def test_the_end_of_a_text_is_not_counted_as_unknown(tmp_path):
    tokenizer = tzoo.load(f"hf:{with_tokenizer('GPT2Model', tmp_path)}").tokenizer
    assert tokenizer.unknown_id is None and tokenizer.unknown_in("<|endoftext|>🙂") == []


def test_a_longer_position_table_lifts_the_limit_that_the_tokenizer_repeats(tmp_path):
    source = with_tokenizer("BertForSequenceClassification", tmp_path, {"model_max_length": 40})
    model = tzoo.load(f"hf:{source}", max_length=80)
    assert not tzoo.predict(model, "cat " * 70)[0]["truncated"]
