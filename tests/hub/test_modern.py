"""Today's architectures: gradients, decoding, the spellings of their configs, and their files."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tzoo
from tests.hub.checkpoints import (
    MODEL_TYPES,
    MODERN,
    PLAINLY,
    VOCABULARY,
    YARN,
    assert_agree,
    assert_close,
    assert_gradients_agree,
    tiny,
)
from tests.hub.test_loading import edit_config, edit_weights
from tzoo.blocks.cache import Cache
from tzoo.data.tokenizer_types import Char

WRITERS = [
    name
    for name, kind in MODEL_TYPES.items()
    if kind in (*MODERN, "llama") and name.endswith(("CausalLM", "Generation"))
]
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32} | {
    "low_freq_factor": 1.5,
    "high_freq_factor": 6.0,
}


def both(name, folder, **settings):
    if name.startswith("Llama"):
        settings = {"head_dim": 12, "rope_scaling": LLAMA_3, "rope_theta": 30.0} | settings
    return tiny(name, folder, **settings), tzoo.load(f"hf:{folder}")


def reloaded(name, folder):
    theirs = getattr(transformers, name).from_pretrained(folder, **PLAINLY)
    return tzoo.load(f"hf:{folder}"), theirs


@pytest.mark.parametrize(
    "name", [*WRITERS, "ModernBertForMaskedLM", "Dinov2ForImageClassification"]
)
@pytest.mark.recent_transformers
def test_gradients_agree_far_past_the_windows_and_chunks(name, tmp_path):
    theirs, ours = both(name, tmp_path / "in")
    inputs = {"input_ids": torch.randint(3, VOCABULARY, (3, 139))}
    if name.startswith("Bart"):
        inputs["decoder_input_ids"] = torch.randint(3, VOCABULARY, (3, 37))
    if name.startswith("Dinov2"):  # fewer rows and more columns than its table has
        inputs = {"pixel_values": torch.randn(3, 3, 9, 21)}
    assert_gradients_agree(ours, theirs, inputs, tmp_path / "gradients")


@pytest.mark.parametrize("name", WRITERS)
@torch.no_grad()
@pytest.mark.recent_transformers
def test_cached_steps_agree_after_a_padded_prompt(name, tmp_path):
    theirs, ours = both(name, tmp_path)
    ids, mask = torch.randint(3, VOCABULARY, (2, 27)), torch.ones(2, 27, dtype=torch.long)
    mask[0, :4] = 0
    source, side = {}, ""
    if name.startswith("Bart"):
        source, side = {"input_ids": torch.randint(3, VOCABULARY, (1, 11))}, "decoder_"
    cache, steps = Cache(), []
    for columns in torch.arange(27).split([9, 1, 3, *[1] * 14]):
        step = {f"{side}input_ids": ids[:, columns], f"{side}attention_mask": mask[:, columns]}
        steps.append(ours(**{k: v.expand(2, -1) for k, v in source.items()}, **step, cache=cache))
    for found, row, real in zip(torch.cat(steps, 1), ids, mask.bool(), strict=True):
        assert_close(found[real], theirs(**source, **{f"{side}input_ids": row[None, real]})[0][0])
    for search in ({}, {"num_beams": 3}):
        search |= {"max_new_tokens": 14, "min_new_tokens": 14}
        prompt = ids[1:, :7]
        assert tzoo.generate(ours, prompt, **search).equal(theirs.generate(prompt, **search))


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("LlamaModel", {"rope_scaling": LLAMA_3, "rope_theta": 30.0}),
        ("LlamaModel", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("Qwen2Model", {"rope_scaling": {"type": "yarn", "factor": 4.0}, "max_window_layers": 2}),
        ("Qwen3Model", {"use_sliding_window": False, "sliding_window": 3, "rope_scaling": None}),
        ("Gemma2Model", {"hidden_act": "gelu"}),
        ("Gemma3TextModel", {"sliding_window_pattern": 3, "rope_scaling": YARN, "rope_theta": 9.0}),
        ("Qwen3NextModel", {"full_attention_interval": 2, "partial_rotary_factor": 0.75}),
        ("DeepseekV3Model", {"auto_map": {"AutoModel": "modeling_deepseek.DeepseekV3Model"}}),
        ("GptOssModel", {}),
        ("GPTNeoXModel", {"rotary_pct": 0.4, "rotary_emb_base": 30}),
        ("ModernBertModel", {"global_attn_every_n_layers": 2, "local_rope_theta": 9.0}),
    ],
)
@pytest.mark.recent_transformers
def test_older_configs_are_read_as_transformers_reads_them(name, older, tmp_path):
    tiny(name, tmp_path)
    file = tmp_path / "config.json"
    stored = json.loads(file.read_text())
    kept = {key: stored[key] for key in stored.keys() - {"rope_parameters", "layer_types"}}
    file.write_text(json.dumps(kept | older))
    assert_agree(*reloaded(name, tmp_path))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Qwen2Model", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("Qwen2Model", {"rope_parameters": {"mrope_section": [1, 1, 2]}}),
        ("Qwen2Model", {"rope_scaling": YARN}),  # beside the newer key, which holds the base
        ("Qwen2Model", {"layer_types": ["full_attention"]}),
        ("Qwen2Model", {"num_hidden_layers": 10**12}),
        ("Qwen3Model", {"rope_parameters": {"partial_rotary_factor": 0.5}}),
        ("Qwen3Model", {"attention_bias": True}),
        ("Gemma3TextModel", {"use_bidirectional_attention": True}),
        ("Gemma3TextModel", {"attn_logit_softcapping": 5.0}),
        ("DeepseekV3Model", {"quantization_config": {"quant_method": "fp8"}}),
        ("DeepseekV3Model", {"auto_map": {"AutoModel": "mine.Model"}}),
        ("DeepseekV3Model", {"scoring_func": "softmax"}),
        ("GptOssModel", {"quantization_config": {"quant_method": "bitsandbytes"}}),
        ("Mamba2Model", {"num_heads": 5}),
        ("ModernBertModel", {"norm_bias": True}),
        ("BartModel", {"encoder_layerdrop": 0.1}),
        ("Dinov2Model", {"image_size": [15, 9]}),
    ],
)
def test_what_would_not_be_honoured_is_refused_by_name(name, changes, tmp_path):
    tiny(name, tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(tzoo.TzooError, match=f"{next(iter(changes))}: .* would not be honoured"):
        tzoo.load(f"hf:{tmp_path}")


@pytest.mark.parametrize(
    ("name", "key"),
    [("GPTNeoXModel", "query_key_value.weight"), ("GptOssModel", "gate_up_proj_bias")],
)
def test_a_weight_whose_rows_are_picked_must_have_just_those_rows(name, key, tmp_path):
    tiny(name, tmp_path)
    edit_weights(
        tmp_path, lambda held: {k: torch.cat([v, v]) if key in k else v for k, v in held.items()}
    )
    with pytest.raises(tzoo.TzooError, match=f"{key}: has the wrong shape"):
        tzoo.load(f"hf:{tmp_path}")


@pytest.mark.recent_transformers
def test_mxfp4_experts_are_read_as_transformers_unpacks_them(tmp_path):
    tiny("GptOssForCausalLM", tmp_path, hidden_size=64, intermediate_size=32)
    file = tmp_path / "model.safetensors"
    floats, packed = load_file(file), load_file(file)
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 126, blocks.shape[:-1], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales).float()
    save_file(floats, file, {"format": "pt"})
    _, theirs = reloaded("GptOssForCausalLM", tmp_path)
    edit_weights(tmp_path, lambda _: packed)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert_agree(tzoo.load(f"hf:{tmp_path}"), theirs)


def test_layers_for_multi_token_prediction_are_listed_as_unused(tmp_path):
    theirs = tiny("Qwen3NextForCausalLM", tmp_path)
    edit_weights(tmp_path, lambda held: held | {"mtp.fc.weight": torch.ones(2, 2)})
    ours = tzoo.load(f"hf:{tmp_path}")
    assert list(ours.changes) == ["mtp.fc.weight"]
    assert_agree(ours, theirs)


def test_a_modernbert_classifier_starts_from_the_pretrained_transform(tmp_path):
    theirs = tiny("ModernBertForMaskedLM", tmp_path)
    ours = tzoo.load(f"hf:{tmp_path}", num_classes=3)
    assert ours.head.transform.weight.equal(theirs.head.dense.weight)
    assert ours.head.norm.weight.equal(theirs.head.norm.weight)


def test_a_tokenizer_that_transformers_would_replace_is_not_exported(tmp_path):
    _, model = both("Qwen2ForCausalLM", tmp_path / "in")
    model.tokenizer = Char().fit(lambda: ["to be or not"])
    with pytest.raises(tzoo.TzooError, match="Qwen2Tokenizer"):
        tzoo.export(model, tmp_path / "out")
