import json

import numpy as np
import pandas as pd
import pytest
import torch

import tzoo
from tests.hub.checkpoints import load_or_skip, with_tokenizer
from tzoo import TzooError

TEXTS = ["The cat sat on the mat.", "", " a [SEP] Dog ", "the cat " * 300, "猫 früh", "The cat"]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def checkpoint(folder, modules=("Transformer", "Pooling"), pooling=(), reading=(), about=()):
    with_tokenizer("BertModel", folder, {"do_lower_case": False})
    listed = [
        {"idx": n, "name": str(n), "path": f"{n}_{it}" * bool(n)}
        | {"type": f"sentence_transformers.models.{it}"}
        for n, it in enumerate(modules)
    ]
    files = {
        "modules.json": listed,
        "1_Pooling/config.json": {"word_embedding_dimension": 32, **dict(pooling)},
        "sentence_bert_config.json": {"max_seq_length": 12, **dict(reading)},
        "config_sentence_transformers.json": dict(about),
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return f"hf:{folder}"


def embedded(model, texts=TEXTS):
    return np.stack([each["embedding"] for each in tzoo.predict(model, texts, batch_size=4)])


@torch.no_grad()
def test_a_text_gets_the_normalized_mean_of_its_first_tokens_here_and_after_export(tmp_path):
    model = tzoo.load(checkpoint(tmp_path, ("Transformer", "Pooling", "Normalize")))
    found = tzoo.predict(model, pd.DataFrame({"text": [TEXTS[3], "the"]}))
    assert [each["truncated"] for each in found] == [True, False]
    for each in found:
        *ids, end = model.tokenizer.encode(each["input"])
        mean = model(torch.tensor([[*ids[:11], end]]))[0].mean(0)
        np.testing.assert_allclose(each["embedding"], mean / mean.norm(), atol=1e-6)
    tzoo.save(model, tmp_path / "saved")
    for _ in range(2):  # an export replaces itself, subfolder included
        tzoo.export(tzoo.load(tmp_path / "saved"), tmp_path / "out")
    np.testing.assert_array_equal(embedded(f"hf:{tmp_path / 'out'}"), embedded(model))
    (tmp_path / "out" / "1_Pooling" / "notes.txt").write_text("mine")
    with pytest.raises(TzooError):
        tzoo.export(model, tmp_path / "out")


def test_a_tables_notice_names_the_length_that_is_embedded(tmp_path):
    model = tzoo.load(checkpoint(tmp_path))
    model.trained_length = 20  # as after fine-tuning
    [notice] = tzoo.predict_file(model, [TEXTS[3]], tmp_path / "vectors.csv").notices
    assert "cut to the 12 tokens" in notice.text


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"modules": ("Transformer", "Pooling", "Dense")}, "modules.json: .*Dense"),
        ({"pooling": {"pooling_mode": "median"}}, "pooling_mode: median"),
        ({"reading": {"query_length": 8}}, "query_length"),
        (
            {"pooling": {"include_prompt": False}}
            | {"about": {"prompts": {"q": "q: "}, "default_prompt_name": "q"}},
            "include_prompt",
        ),
    ],
)
def test_what_is_not_honoured_is_refused_by_name_but_the_model_loads(tmp_path, files, named):
    model = tzoo.load(checkpoint(tmp_path, **files))
    with pytest.raises(TzooError, match=named):
        embedded(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        {"pooling": {"pooling_mode": MODES}, "reading": {"do_lower_case": True}},
        {"pooling": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}},
        {"modules": ("Transformer", "Pooling", "Normalize")}
        | {"about": {"prompts": {"q": "on: "}, "default_prompt_name": "q", "truncate_dim": 5}},
    ],
)
def test_every_setting_acts_as_in_sentence_transformers(tmp_path, files):
    library = pytest.importorskip("sentence_transformers")
    model = tzoo.load(checkpoint(tmp_path, **files))
    tzoo.export(model, tmp_path / "out")
    tzoo.export(model, tmp_path / "plain")
    (tmp_path / "plain" / "modules.json").unlink()
    library.SentenceTransformer(str(tmp_path)).save(str(tmp_path / "new"), create_model_card=False)
    # The library forgets `do_lower_case` in a folder that it has saved anew.
    saved_anew = [] if "reading" in files else ["new"]
    for folder in (tmp_path / name for name in ("", "out", "plain", *saved_anew)):
        expected = library.SentenceTransformer(str(folder)).encode(TEXTS)
        np.testing.assert_allclose(embedded(f"hf:{folder}"), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_published_models_embed_as_in_sentence_transformers(name):
    model, library = load_or_skip(name), pytest.importorskip("sentence_transformers")
    expected = library.SentenceTransformer(name).encode(TEXTS)
    np.testing.assert_allclose(embedded(model), expected, atol=1e-6)
