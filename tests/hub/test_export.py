"""Models that began in the zoo, or were changed here, on their way out."""

import json
import os
import warnings
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from typer.testing import CliRunner

import tzoo
from tests.hub.checkpoints import PLAINLY, VOCABULARY, assert_agree, tiny, with_tokenizer
from tzoo.cli.main import app
from tzoo.data.tokenizer_types import Bpe, Char
from tzoo.hub import facts

SIZES = {"dim": 16, "depth": 2, "heads": 2, "init": {"std": 0.3}}
GPT = {"type": "decoder", "vocab_size": VOCABULARY, "position": "learned", **SIZES}
LLAMA = GPT | {"position": "rotary", "norm": "rms_norm", "feedforward": "gated", "bias": False}
BERT = GPT | {"type": "encoder", "norm_position": "post", "embedding_norm": True}
T5 = LLAMA | {"type": "seq2seq", "position": "relative", "attention_scale": 1}
DINO = {"type": "dinov2_tiny", "image_size": 12, "init.std": 0.3}
WINDOWS = [{"type": "sliding_window", "window": window} for window in (3, 5)]
SMALL = {"vocab_size": VOCABULARY, "dim": 32, "init.std": 0.3}
VIT = {"type": "vit", "image_size": 8, "num_classes": 3, **SIZES}


def exported(model, folder):
    tzoo.export(model, folder)
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    return getattr(transformers, name).from_pretrained(folder, **PLAINLY)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (GPT | {"bias": False, "feedforward.activation": "squared_relu"}, "GPT2LMHeadModel"),
        (LLAMA | {"kv_heads": 1}, "LlamaForCausalLM"),
        (LLAMA | {"attention": {"type": "sliding_window", "window": 3}}, "MistralForCausalLM"),
        (BERT | {"token_types": 2, "head": {"type": "lm", "transform": "gelu"}}, "BertForMaskedLM"),
        (BERT, "BertModel"),
        (T5 | {"feedforward.activation": "gelu", "decoder.depth": 1}, "T5ForConditionalGeneration"),
        (VIT, "ViTForImageClassification"),
        (LLAMA | {"projection.bias": True}, "Qwen2ForCausalLM"),
        (GPT | {"position": "rotary_yarn", "block": "parallel"}, "GPTNeoXForCausalLM"),
        (SMALL | {"type": "qwen3_tiny"}, "Qwen3ForCausalLM"),
        (SMALL | {"type": "qwen3_next_tiny"}, "Qwen3NextForCausalLM"),
        (SMALL | {"type": "gemma3_tiny"}, "Gemma3ForCausalLM"),
        (SMALL | {"type": "olmo2_tiny"}, "Olmo2ForCausalLM"),
        (SMALL | {"type": "deepseek_v3_tiny"}, "DeepseekV3ForCausalLM"),
        (SMALL | {"type": "gpt_oss_tiny"}, "GptOssForCausalLM"),
        (SMALL | {"type": "mamba2_tiny"}, "Mamba2ForCausalLM"),
        (SMALL | {"type": "modernbert_tiny"}, "ModernBertModel"),
        (
            SMALL | {"type": "modernbert_tiny", "head": {"type": "lm", "transform": "gelu"}},
            "ModernBertForMaskedLM",
        ),
        (DINO, "Dinov2Model"),
        (
            DINO | {"head": {"type": "classifier", "pooling": "cls_mean"}, "num_classes": 3},
            "Dinov2ForImageClassification",
        ),
    ],
)
def test_a_model_built_here_finds_its_counterpart(options, name, tmp_path):
    model = tzoo.build(options["type"], **options).eval()
    theirs = exported(model, tmp_path)
    assert type(theirs).__name__ == name
    assert_agree(model, theirs)


@pytest.mark.parametrize(
    "name", ["GPT2LMHeadModel", "LlamaModel", "BertModel", "DistilBertForMaskedLM", "AlbertModel"]
)
def test_a_new_head_is_one_that_the_architecture_has(name, tmp_path):
    tiny(name, tmp_path / "in")
    tzoo.save(tzoo.load(f"hf:{tmp_path / 'in'}"), tmp_path / "saved")
    model = tzoo.load(tmp_path / "saved", head="classifier", num_classes=4)
    assert_agree(model, exported(model, tmp_path / "out"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (GPT | {"attention": "lsh"}, "attention: lsh here, dense there"),
        (GPT | {"attention": ["dense", "sliding_window"]}, "attention: .*sliding_window"),
        (GPT | {"attention": "linear"}, "attention: linear"),
        (GPT | {"position": "alibi"}, "position: alibi here, learned there"),
        (LLAMA | {"position": ["rotary", "none"]}, "position: .*none"),
        (GPT | {"feedforward": "moe"}, "feedforward: moe"),
        (GPT | {"qk_norm": True}, "qk_norm: True here"),
        (GPT | {"kv_heads": 1}, "kv_heads: 1 here, 2 there"),
        (GPT | {"embedding_scale": True}, "embedding_scale"),
        (GPT | {"attention_scale": 0.1}, "attention_scale"),
        (GPT | {"layer_groups": 1}, "layer_groups"),
        (GPT | {"head.bias": True}, "head.bias"),
        (GPT | {"head": {"type": "classifier", "pooling": "mean"}, "num_classes": 2}, "pooling"),
        (GPT | {"feedforward": ["mlp", {"activation": "relu"}]}, "feedforward.activation"),
        (LLAMA | {"position.fraction": 0.5}, "position.fraction"),
        (BERT | {"token_types": 2, "num_classes": 2}, "head.transform"),
        (BERT | {"embedding_norm": False}, "embedding_norm"),
        (T5 | {"decoder.attention": "sliding_window"}, "decoder.attention"),
        (T5 | {"target_vocab_size": 9}, "target_vocab_size"),
        (T5 | {"feedforward": "moe"}, "feedforward: moe"),
        (VIT | {"stem": "conv"}, "stem: conv"),
        (LLAMA | {"modifiers": ["value_residual"]}, "modifiers: value_residual here, none there"),
        (LLAMA | {"block": "hyper_connections"}, "block: hyper_connections"),
        (LLAMA | {"parametrization": "mup"}, "parametrization"),
        (LLAMA | {"head.cap": 5}, "head.cap"),
        (LLAMA | {"depth": 3, "attention": ["dense", *WINDOWS]}, "attention"),
        (SMALL | {"type": "qwen3_tiny", "depth": 3, "attention": ["dense", *WINDOWS]}, "attention"),
        (SMALL | {"type": "gpt_oss_tiny", "feedforward.score": "sigmoid"}, "feedforward.score"),
        (SMALL | {"type": "qwen3_next_tiny", "feedforward.shared_gate": False}, "shared_gate"),
        (
            SMALL | {"type": "qwen3_next_tiny", "feedforward.shared.activation": "gelu"},
            "shared.act",
        ),
    ],
)
def test_a_block_without_a_counterpart_is_named(options, message, tmp_path):
    with pytest.raises(tzoo.TzooError, match=message):
        tzoo.export(tzoo.build(options["type"], **options), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_command_exports_a_model_with_its_own_tokenizer(tmp_path):
    model = tzoo.build(GPT).eval()
    model.tokenizer = Char().fit(lambda: ["to be or not"])
    tzoo.save(model, tmp_path / "saved")
    for _ in range(2):  # the second replaces the first
        arguments = ["export", f"{tmp_path}/saved", "--format", "hf", "--out", f"{tmp_path}/out"]
        assert CliRunner().invoke(app, arguments).exit_code == 0
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("or to be")
    assert inputs["input_ids"] == model.tokenizer.encode("or to be")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_agree(model, theirs, {key: torch.tensor([row]) for key, row in inputs.items()})


def test_an_export_destroys_nothing(tmp_path):
    model = tzoo.build(GPT)
    tzoo.save(model, tmp_path / "saved")
    tiny("GPT2Model", tmp_path / "theirs")
    for name in ("saved", "theirs"):
        with pytest.raises(tzoo.TzooError, match="no part of an earlier export"):
            tzoo.export(model, tmp_path / name)


def test_an_option_that_the_export_has_never_heard_of_is_compared(monkeypatch, tmp_path):
    monkeypatch.setattr(facts, "_ACCOUNTED_FOR", facts._ACCOUNTED_FOR - {"kernel"})
    with pytest.raises(tzoo.TzooError, match=r"decoder\.kernel: dense here, auto there"):
        tzoo.export(tzoo.build(T5, decoder={"kernel": "dense"}), tmp_path / "out")


def test_a_regression_gives_its_numbers_through_a_pipeline(tmp_path):
    source = with_tokenizer("BertForSequenceClassification", tmp_path / "in", id2label={0: "score"})
    run = {
        "model": {"from": f"hf:{source}"},
        "task": "regression",
        "data": {"type": "table", "train": [("a cat", 20.0), ("a dog", 80.0)], "val": 0},
        "train": {"steps": 1, "batch_size": 2},
    }
    model, texts = tzoo.train(run, tmp_path / "run", progress=False).model, ["a cat", "a dog"]
    pipeline = transformers.pipeline("text-classification", tzoo.export(model, tmp_path / "out"))
    found = tzoo.predict(model, texts)
    assert [it["score"] for it in pipeline(texts)] == pytest.approx([it["value"] for it in found])
    assert "probability" not in found[0]
    model.target_scale = 1_700_000_000, 17
    with pytest.raises(tzoo.TzooError, match="would round away"):
        tzoo.export(model, tmp_path / "out")


def test_a_fitted_tokenizers_mask_hides_its_space_in_a_pipeline_too(tmp_path):
    tokenizer = Bpe().fit(lambda: ["the cat sat"] * 2).reframed("cls", "sep")
    head = {"type": "lm", "transform": "gelu", "bias": True}
    model = tzoo.build(BERT | {"vocab_size": tokenizer.vocab_size, "head": head}).eval()
    model.tokenizer, text = tokenizer, "the [MASK] sat"
    expected = transformers.pipeline("fill-mask", tzoo.export(model, tmp_path / "out"))(text)
    shares = [each["probability"] for each in tzoo.predict(model, text)[0]["masks"][0]]
    assert shares == pytest.approx([each["score"] for each in expected], abs=1e-5)


@pytest.mark.parametrize("in_files", [False, True])
def test_settings_and_chat_templates_survive_fine_tuning(in_files, tmp_path):
    template = "{% for it in messages %}<a>{{ it.content }}{{ eos_token }}{% endfor %}"
    settings = {"padding_side": "left", "truncation_side": "left", "model_max_length": 33}
    own = settings | {"chat_template": template, "additional_special_tokens": ["<b>"]}
    tasks = {"text-generation": {"max_length": 50}}
    source = with_tokenizer("GPT2LMHeadModel", tmp_path / "in", own, task_specific_params=tasks)
    generation = {"min_length": 5, "bad_words_ids": [[7, 8]], "suppress_tokens": [9]}
    (tmp_path / "in/generation_config.json").write_text(json.dumps(generation))
    if in_files:
        (tmp_path / "in/chat_template.jinja").write_text("é" + template, "utf-8")
        (tmp_path / "in/additional_chat_templates").mkdir()
        (tmp_path / "in/additional_chat_templates/tool_use.jinja").write_text("tools")
    (tmp_path / "text.txt").write_text("the cat sat " * 20)
    run = {
        "model": {"from": f"hf:{source}"},
        "task": "causal_lm",
        "data": {"type": "text", "train": str(tmp_path / "text.txt"), "val": 0, "length": 8},
        "train": {"steps": 1, "batch_size": 2},
    }
    tzoo.train(run, tmp_path / "run", progress=False)
    out = tzoo.export(tzoo.load(tmp_path / "run"), tmp_path / "out")
    before, after = map(transformers.AutoTokenizer.from_pretrained, (source, out))
    assert {key: getattr(after, key) for key in settings} == settings
    assert after.chat_template == before.chat_template
    assert set(after.all_special_tokens) == set(before.all_special_tokens)
    chat = [{"role": "user", "content": "hello world"}]
    assert after.apply_chat_template(chat) == before.apply_chat_template(chat)
    assert transformers.AutoConfig.from_pretrained(out).task_specific_params == tasks
    assert (
        transformers.GenerationConfig.from_pretrained(out).to_dict().items() >= generation.items()
    )


def test_classes_of_one_name_are_told_apart_and_exported_as_they_came(tmp_path):
    names = {0: "crane", 1: "heron", 2: "crane"}
    source = with_tokenizer("BertForSequenceClassification", tmp_path / "in", id2label=names)
    model = tzoo.load(f"hf:{source}")
    shares = model(torch.tensor([model.tokenizer.encode("a cat")])).softmax(-1)[0]
    (found,), shown = tzoo.predict(model, "a cat"), ["crane (0)", "heron", "crane (2)"]
    assert found["probabilities"] == pytest.approx(dict(zip(shown, shares.tolist(), strict=True)))
    assert (found["index"], found["label"]) == (shares.argmax(), shown[shares.argmax()])
    out = tzoo.export(model, tmp_path / "out")
    assert transformers.AutoConfig.from_pretrained(out).id2label == names


def test_a_fitted_tokenizer_reads_special_tokens_as_text_there_too(tmp_path):
    model, text = tzoo.build(GPT), "to [END] be"
    model.tokenizer = Char().fit(lambda: [text])
    theirs = transformers.AutoTokenizer.from_pretrained(tzoo.export(model, tmp_path / "out"))
    assert theirs(text).input_ids == model.tokenizer.encode(text)
    assert len(model.tokenizer.encode(text)) == len(text)


@pytest.mark.parametrize(
    "change", [{"modifiers": ["cap"]}, {"block": "two_norms"}, {"projection": "low_rank"}]
)
def test_a_part_that_transformers_would_not_compute_is_refused(change, tmp_path):
    tzoo.add_registry(Path(__file__).parents[1] / "blocks/outside/registry.yaml")
    with pytest.raises(tzoo.TzooError, match=f"{next(iter(change))}: .* here"):
        tzoo.export(tzoo.build(LLAMA | change), tmp_path / "out")


def test_loading_and_exporting_leave_the_process_as_it_was_and_follow_the_umask(tmp_path):
    source = with_tokenizer("BertForSequenceClassification", tmp_path / "in")

    def state():
        held = [file.path for file in psutil.Process().open_files()]
        return dict(os.environ), list(warnings.filters), torch.get_rng_state().tolist(), held

    earlier, before = os.umask(0o027), state()
    try:
        model = tzoo.load(f"hf:{source}")
        tzoo.predict(model, ["a cat"])
        out = tzoo.export(model, tmp_path / "out")
    finally:
        os.umask(earlier)
    assert state() == before
    assert {file.stat().st_mode & 0o777 for file in out.iterdir()} == {0o640}


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_an_export_does_not_replace_a_file_that_was_edited_since(tmp_path, name):
    model, file = tzoo.build(GPT), tmp_path / "out" / name
    for _ in range(2):
        tzoo.export(model, file.parent)
    edited = json.loads(file.read_text()) | {"top_k": 3}
    file.write_text(json.dumps(edited))
    with pytest.raises(tzoo.TzooError, match=f"holds '{name}'"):
        tzoo.export(model, file.parent)
    assert json.loads(file.read_text()) == edited


@pytest.mark.parametrize("scheme", ["rotary_llama3", "rotary_yarn"])
@pytest.mark.parametrize(("stated", "written"), [(None, 12_000), (5000, 5000)])
def test_scaled_positions_go_out_with_the_length_that_they_reach(scheme, stated, written, tmp_path):
    position = {"type": scheme, "original_length": 4000, "factor": 3}
    sizes = {"vocab_size": 9, "dim": 16, "depth": 1, "max_length": stated}
    tzoo.export(tzoo.build("llama_tiny", position=position, **sizes), tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).max_position_embeddings == written
