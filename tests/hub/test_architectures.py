"""Every architecture and head, in and out again, against `transformers`."""

import pytest
import torch
import transformers

import tzoo
from tests.hub.checkpoints import (
    MODEL_TYPES,
    PLAINLY,
    YARN,
    assert_agree,
    assert_close,
    inputs_for,
    logits_of,
    tiny,
)

BIASED = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)
VARIANTS = [
    ("GPT2LMHeadModel", {"tie_word_embeddings": False, "n_inner": 20, "scale_attn_weights": False}),
    ("LlamaForCausalLM", {"tie_word_embeddings": True, "head_dim": 8}),
    ("LlamaForSequenceClassification", {"attention_bias": True, "mlp_bias": True}),
    ("MistralForCausalLM", {"sliding_window": None}),
    (
        "T5ForConditionalGeneration",
        {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
    ("T5Model", {"feed_forward_proj": "gated-silu"}),
    ("BertForMaskedLM", {"tie_word_embeddings": False, "hidden_act": "relu"}),
    ("BertForSequenceClassification", {"id2label": {0: "score"}}),
    ("BertForPreTraining", {"model_type": "bert"}),
    ("RobertaForMaskedLM", {"pad_token_id": 0, "hidden_act": "silu"}),
    ("DistilBertForMaskedLM", {"sinusoidal_pos_embds": True, "tie_word_embeddings": False}),
    ("AlbertForMaskedLM", {"embedding_size": 16, "num_hidden_groups": 3}),
    ("LongformerModel", {"attention_window": 6}),
    ("ViTModel", {"image_size": (8, 12)}),
    ("Qwen2ForCausalLM", {"use_sliding_window": False, "tie_word_embeddings": True}),
    ("Qwen3ForCausalLM", {"rope_scaling": YARN | {"attention_factor": 1.4}}),
    ("Gemma2ForCausalLM", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    ("Qwen3NextModel", {"norm_topk_prob": False, "decoder_sparse_step": 3}),
    ("DeepseekV3Model", {"q_lora_rank": None, "rope_interleave": False, "rope_scaling": None}),
    ("GptOssModel", {"rope_scaling": {"rope_type": "default"}}),
    ("GPTNeoXForCausalLM", {"use_parallel_residual": False, "tie_word_embeddings": True}),
    (
        "Mamba2ForCausalLM",
        {"use_bias": True, "use_conv_bias": False, "time_step_limit": (0.01, 0.05)},
    ),
    ("ModernBertForSequenceClassification", {"classifier_pooling": "mean"} | BIASED),
    ("Dinov2Model", {"use_swiglu_ffn": True, "qkv_bias": False}),
    ("BartForConditionalGeneration", {"scale_embedding": True, "activation_function": "relu"}),
]
CASES = [(name, {}) for name in MODEL_TYPES] + VARIANTS


@pytest.mark.parametrize(("name", "settings"), CASES, ids=[f"{n}{'*' * bool(s)}" for n, s in CASES])
@pytest.mark.recent_transformers
def test_outputs_agree_after_loading_and_after_export(name, settings, tmp_path):
    theirs = tiny(name, tmp_path / "in", **settings)
    ours = tzoo.load(f"hf:{tmp_path / 'in'}")
    assert not ours.training
    assert_agree(ours, theirs)

    tzoo.save(ours, tmp_path / "saved")
    tzoo.export(tzoo.load(tmp_path / "saved"), tmp_path / "out")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    back, report = getattr(transformers, config.architectures[0]).from_pretrained(
        tmp_path / "out", output_loading_info=True, **PLAINLY
    )
    assert not report["unexpected_keys"]
    assert all(key.startswith("pooler.") for key in report["missing_keys"])
    assert_agree(ours, back)
    assert_agree(tzoo.load(f"hf:{tmp_path / 'out'}"), theirs)
    if settings.get("sliding_window", 1):
        assert config.model_type == theirs.config.model_type
    if "Classification" in name and theirs.config.num_labels > 1:
        assert ours.labels == ("no", "yes", "maybe") == tuple(config.id2label.values())


@pytest.mark.parametrize(
    "name", [name for name, kind in MODEL_TYPES.items() if kind not in ("vit", "dinov2")]
)
@torch.no_grad()
@pytest.mark.recent_transformers
def test_each_row_of_a_padded_batch_agrees_with_that_row_alone(name, tmp_path):
    theirs, ours = tiny(name, tmp_path), tzoo.load(f"hf:{tmp_path}")
    inputs, mask = inputs_for(ours), torch.ones(2, 19, dtype=torch.bool)
    mask[0, :7] = mask[1, 14:] = False
    batch = ours(**inputs, attention_mask=mask)
    for row, real in enumerate(mask):
        alone = {k: (v[row] if "decoder" in k else v[row, real])[None] for k, v in inputs.items()}
        by_token = batch.ndim == 3 and "decoder_input_ids" not in inputs
        assert_close(batch[row, real] if by_token else batch[row], logits_of(theirs, alone)[0])


def test_longformer_honours_global_tokens(tmp_path):
    theirs, ours = tiny("LongformerForMaskedLM", tmp_path), tzoo.load(f"hf:{tmp_path}")
    chosen = torch.zeros(2, 19, dtype=torch.long)
    chosen[0, [0, 11]] = chosen[1, 5] = 1
    assert_agree(ours, theirs, inputs_for(ours) | {"global_attention_mask": chosen})
