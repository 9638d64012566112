import json

import pytest
import torch
import transformers

import tzoo
from tests.chat.checkpoints import CHATS, chat_checkpoint, write_chats
from tests.hub.checkpoints import MODEL_TYPES, assert_agree, inputs_for, tiny
from tzoo.hub import sources
from tzoo.hub.adapter import adapter_of
from tzoo.training.adaptation import Lora, adapt

peft = pytest.importorskip("peft")

QUICK = ("LlamaForCausalLM", "GPT2LMHeadModel", "GPTNeoXForCausalLM")
QUICK += ("BertForSequenceClassification",)
TARGETS = dict.fromkeys(("qwen3_next", "deepseek_v3", "gpt_oss"), ("attention",))
TARGETS["mamba2"] = ("gate", "input", "step")


def adapted(folder, lora, **changes):
    """A model with updates that are not zero, and their adapter."""
    source = f"hf:{folder}"
    model = adapt(tzoo.load(source, **changes), None, lora)
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.add_(0.2 * torch.randn_like(parameter))
    outline = adapt(sources.outline(source, **changes), None, lora)
    return model.eval(), adapter_of(model, outline, source)


@pytest.mark.filterwarnings("error:.*(missing|Unexpected|did not match)")
@pytest.mark.parametrize(
    "name",
    [it if it in QUICK else pytest.param(it, marks=pytest.mark.slow) for it in MODEL_TYPES],
)
def test_peft_gives_the_same_outputs(tmp_path, name):
    theirs = tiny(name, tmp_path / "base")
    targets = TARGETS.get(MODEL_TYPES[name], ("*",))
    model, adapter = adapted(tmp_path / "base", Lora(rank=3, alpha=5, targets=targets))
    adapter.write(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")
    assert_agree(model, loaded.get_base_model() if "Answering" in name else loaded)


def test_a_new_head_and_trained_biases_come_along(tmp_path):
    tiny("BertForMaskedLM", tmp_path / "base")
    lora = Lora(targets=("qkv",), train=("head", "blocks.*.bias"))
    model, adapter = adapted(tmp_path / "base", lora, head="classifier", num_classes=3)
    adapter.write(tmp_path / "adapter")
    loader = peft.AutoPeftModelForSequenceClassification
    assert_agree(model, loader.from_pretrained(tmp_path / "adapter", num_labels=3))


@pytest.mark.parametrize(
    ("name", "lora", "changes", "message"),
    [
        ("LlamaForCausalLM", Lora(), {"attention": "sliding_window"}, "model.attention differs"),
        ("LlamaForCausalLM", Lora(train=("norm",)), {}, "no head and no bias"),
        pytest.param("GptOssForCausalLM", Lora(), {}, "experts in one", marks=pytest.mark.slow),
        pytest.param("Mamba2Model", Lora(), {}, "Mamba's output map", marks=pytest.mark.slow),
    ],
)
def test_no_adapter_is_made_that_would_give_another_model(tmp_path, name, lora, changes, message):
    tiny(name, tmp_path)
    with pytest.raises(tzoo.TzooError, match=message):
        adapted(tmp_path, lora, **changes)


@pytest.mark.parametrize(
    "devices",
    [
        {},
        pytest.param({"devices": 2}, marks=pytest.mark.slow),
        pytest.param({"devices": 2, "strategy": "fsdp"}, marks=pytest.mark.slow),
    ],
)
def test_a_run_saves_its_adapter_with_the_template_that_it_learnt(tmp_path, devices):
    chat_checkpoint(tmp_path / "base", template=None)
    run = {
        "model": {"from": f"hf:{tmp_path / 'base'}"},
        "data": {"type": "chat", "train": write_chats(tmp_path / "c.jsonl", CHATS)},
        "train": {"lora": True, "steps": 4, "optimizer": {"lr": 0.02}, "precision": "32-true"},
    }
    overrides = {f"train.{key}": value for key, value in devices.items()}
    model = tzoo.train(run, tmp_path / "run", overrides, progress=False).model
    folder = tmp_path / "run/adapter"
    assert_agree(model, peft.AutoPeftModelForCausalLM.from_pretrained(folder))
    assert json.loads((folder / "adapter_config.json").read_text())["r"] == 8
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert theirs.apply_chat_template(CHATS[0], tokenize=False).startswith("<bos>User:\nhello")
    inputs = inputs_for(model)
    assert not torch.allclose(model(**inputs), tzoo.load(run["model"]["from"])(**inputs), atol=0.01)
    if devices:
        alone = tzoo.train(run, tmp_path / "alone", progress=False).model
        torch.testing.assert_close(model(**inputs), alone(**inputs), atol=1e-3, rtol=0)
