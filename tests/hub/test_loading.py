"""Checkpoints as they are found, swaps, and what is refused."""

import json
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tzoo
from tests.hub.checkpoints import assert_agree, assert_close, inputs_for, tiny
from tzoo.hub import sources

CLASSIFIER = "BertForSequenceClassification"


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: value.clone() for name, value in load_file(path).items()}), path)


def test_shards_load(tmp_path):
    theirs = tiny("LlamaForCausalLM", tmp_path / "whole")
    theirs.save_pretrained(tmp_path, max_shard_size="5KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_agree(tzoo.load(f"hf:{tmp_path}"), theirs)


@pytest.mark.parametrize(
    "name", ["BertForPreTraining", "GPT2LMHeadModel", "ViTModel", "T5ForConditionalGeneration"]
)
def test_an_old_pickled_state_dict_with_old_names_loads(name, tmp_path):
    theirs = tiny(name, tmp_path, **{"model_type": "bert"} if name.startswith("Bert") else {})
    old = {
        key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("Norm.bias", "Norm.beta"): value
        for key, value in theirs.state_dict().items()
    }
    old["h.0.attn.bias" if "GPT" in name else "embeddings.position_ids"] = torch.ones(1, 4)
    if "T5" in name:
        del old["embeddings.position_ids"]
    (tmp_path / "model.safetensors").unlink()
    torch.save(old, tmp_path / "pytorch_model.bin")
    assert_agree(tzoo.load(f"hf:{tmp_path}"), theirs)


@pytest.mark.parametrize(
    "stated", [{"tie_word_embeddings": False}, {"scale_decoder_outputs": False}]
)
def test_flan_t5_keeps_its_own_output_layer_in_either_style_of_config(stated, tmp_path):
    tiny("T5ForConditionalGeneration", tmp_path, feed_forward_proj="gated-gelu")
    edit_weights(tmp_path, lambda weights: weights | {"lm_head.weight": torch.randn(50, 16)})
    config = json.loads((tmp_path / "config.json").read_text())
    del config["scale_decoder_outputs"]
    (tmp_path / "config.json").write_text(json.dumps(config | stated))
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path)
    assert_agree(ours := tzoo.load(f"hf:{tmp_path}"), theirs)
    tzoo.export(ours, tmp_path / "out")
    assert_agree(ours, transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "out"))


def test_weights_are_float32_unless_asked_otherwise(tmp_path):
    tiny("LlamaForCausalLM", tmp_path).bfloat16().save_pretrained(tmp_path)
    for dtype in (None, torch.bfloat16):
        model = tzoo.load(f"hf:{tmp_path}", dtype=dtype)
        assert {parameter.dtype for parameter in model.parameters()} == {dtype or torch.float32}


def test_loading_and_exporting_need_no_transformers(tmp_path):
    tiny("GPT2LMHeadModel", tmp_path)
    script = "import sys, tzoo; sys.modules['transformers'] = None\n"
    script += "tzoo.export(tzoo.load('hf:.'), 'out')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "out/model.safetensors").exists()


def test_options_and_outline_read_no_weights(tmp_path):
    tiny("BertForTokenClassification", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert sources.options_of(f"hf:{tmp_path}", dropout=0.3).dropout == 0.3
    assert sources.outline(f"hf:{tmp_path}").labels == ("no", "yes", "maybe")
    with pytest.raises(tzoo.TzooError, match="holds no weights"):
        tzoo.load(f"hf:{tmp_path}")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("GPT2Model", {"model_type": "mamba"}, "'mamba' is no known architecture"),
        ("GPT2Model", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("GPT2Model", {"activation_function": "mish"}, "activation_function: 'mish'"),
        ("GPT2Model", {"n_layer": 3}, r"h.2.ln_1.weight: is missing"),
        ("GPT2Model", {"n_layer": 1}, r"h.1.ln_1.weight: has no place"),
        ("GPT2Model", {"vocab_size": 51}, r"has shape \(50, 16\), not \(51, 16\)"),
        ("GPT2Model", {"n_embd": "wide"}, "config.json: dim: expected"),
        ("GPT2Model", {"auto_map": {"AutoModel": "custom.Model"}}, "auto_map"),
        ("GPT2Model", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("BertModel", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("BertModel", {"is_decoder": True}, "is_decoder"),
        ("BertModel", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("BertModel", {"architectures": ["BertForMultipleChoice"]}, "BertForMultipleChoice"),
        ("MistralModel", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        (CLASSIFIER, {"problem_type": "regression"}, "problem_type"),
        ("BertForTokenClassification", {"id2label": None, "num_labels": 10**12}, "labels; at most"),
        ("AlbertModel", {"inner_group_num": 2}, "inner_group_num"),
        ("LlamaModel", {"rope_parameters": {"rope_type": "llama3"}}, "rope_parameters"),
        ("LlamaModel", {"mlp_bias": True}, "mlp_bias"),
        ("RobertaModel", {"pad_token_id": None}, "wrong kind"),
        ("ViTModel", {"qkv_bias": False}, "qkv_bias"),
    ],
)
def test_a_config_that_would_not_be_honoured_is_refused_by_name(name, changes, message, tmp_path):
    tiny(name, tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(tzoo.TzooError, match=message):
        tzoo.load(f"hf:{tmp_path}")


def test_a_tied_weight_that_differs_from_its_twin_is_refused(tmp_path):
    tiny("GPT2LMHeadModel", tmp_path)
    edit_weights(tmp_path, lambda weights: weights | {"lm_head.weight": torch.randn(50, 16)})
    with pytest.raises(tzoo.TzooError, match=r"lm_head\.weight: differs from wte"):
        tzoo.load(f"hf:{tmp_path}")


def test_of_two_output_biases_the_one_that_transformers_reads_is_kept(tmp_path):
    tiny("AlbertForMaskedLM", tmp_path)
    edit_weights(tmp_path, lambda weights: weights | {"predictions.decoder.bias": torch.randn(50)})
    theirs = transformers.AlbertForMaskedLM.from_pretrained(tmp_path)
    assert_agree(tzoo.load(f"hf:{tmp_path}"), theirs)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_runs_no_code(tmp_path):
    tiny("GPT2Model", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(tmp_path / "ran"), 2))
    with pytest.raises(tzoo.TzooError, match="other than tensors"):
        tzoo.load(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_file_is_an_error(file, tmp_path):
    tiny("GPT2Model", tmp_path)
    (tmp_path / file).write_text('{"cut": ')
    with pytest.raises(tzoo.TzooError, match=r"damaged|unreadable|cannot be read"):
        tzoo.load(f"hf:{tmp_path}")


def test_a_source_of_the_wrong_kind_says_how_to_name_it(tmp_path):
    tiny("GPT2Model", tmp_path / "theirs")
    tzoo.save(tzoo.load(f"hf:{tmp_path}/theirs"), tmp_path / "run/model")
    assert tzoo.load(tmp_path / "run").options.dim == 16
    for source, message in {
        f"{tmp_path}/theirs": "Name it hf:",
        f"hf:{tmp_path}/run/model": "without 'hf:'",
        f"hf:{tmp_path}/absent": "no such folder",
        f"{tmp_path}/absent": "no such folder",
        "hf:not a/valid/name": "cannot be downloaded",
    }.items():
        with pytest.raises(tzoo.TzooError, match=message):
            tzoo.load(source)


def test_a_new_classifier_starts_from_berts_pooler_and_is_listed(tmp_path, caplog):
    theirs = tiny("BertForPreTraining", tmp_path, model_type="bert")
    model = tzoo.load(f"hf:{tmp_path}", num_classes=3)
    inputs = inputs_for(model)
    assert_close(model(**inputs), model.head.output(theirs.bert(**inputs).pooler_output))
    assert model.changes["head.output.weight"] == "new, by init 'normal'"
    assert model.changes["head.norm.weight"] == "dropped"
    assert all(name.startswith(("head.", "cls.seq_rel")) for name in model.changes)
    assert "head.output.weight: new" in caplog.text


def test_other_classes_replace_only_the_output_layer_and_drop_the_labels(tmp_path):
    tiny("RobertaForSequenceClassification", tmp_path)
    model = tzoo.load(f"hf:{tmp_path}", num_classes=5)
    assert set(model.changes) == {"head.output.weight", "head.output.bias"}
    assert model.labels is None


def test_a_head_that_the_zoo_lacks_can_be_replaced(tmp_path):
    theirs = tiny("BertForMultipleChoice", tmp_path, model_type="bert")
    model = tzoo.load(f"hf:{tmp_path}", head="none")
    assert_agree(model, theirs.bert)
    assert set(model.changes) == {
        f"{it}.{leaf}" for it in ("classifier", "bert.pooler.dense") for leaf in ("weight", "bias")
    }


def test_a_swapped_window_keeps_the_weights(tmp_path):
    tiny("LlamaForCausalLM", tmp_path)
    model = tzoo.load(f"hf:{tmp_path}", attention={"type": "sliding_window", "window": 5})
    config = json.loads((tmp_path / "config.json").read_text())
    config = transformers.MistralConfig(**config | {"model_type": "mistral", "sliding_window": 5})
    assert_agree(model, transformers.MistralForCausalLM.from_pretrained(tmp_path, config=config))
    assert not model.changes


def test_a_longer_context_resamples_the_positions(tmp_path):
    theirs = tiny("RobertaForMaskedLM", tmp_path)
    model = tzoo.load(f"hf:{tmp_path}", max_length=75)
    table = theirs.roberta.embeddings.position_embeddings.weight[2:]
    assert_close(model.stack.position.table.weight[::2], table)
    assert model.changes == {"stack.position.table.weight": "resampled"}
    assert model(torch.randint(3, 50, (1, 75))).shape == (1, 75, 50)


@torch.no_grad()
def test_another_image_size_resamples_as_transformers_does(tmp_path):
    theirs = tiny("ViTForImageClassification", tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": 12}')
    model, pixels = tzoo.load(f"hf:{tmp_path}", image_size=20), torch.randn(2, 3, 20, 20)
    assert_close(model(pixels), theirs(pixels, interpolate_pos_encoding=True).logits)
    assert model.preprocess.size == 20 and model.labels == ("no", "yes", "maybe")


def test_a_change_that_cannot_keep_the_weights_is_refused(tmp_path):
    tiny("GPT2LMHeadModel", tmp_path)
    with pytest.raises(tzoo.TzooError, match="cannot be kept with another dim"):
        tzoo.load(f"hf:{tmp_path}", dim=32)
