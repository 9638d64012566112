"""Tiny models of `transformers` with random weights, for every architecture and head."""

import copy
import re

import pytest
import torch
import transformers
from safetensors.torch import save_file

import tzoo
from tests.hub.vocabularies import write_tokenizer
from tzoo.hub.architectures import ARCHITECTURES

VOCABULARY = 50
# The fused attention of `transformers` leaves out Gemma 2's cap, and its experts refuse odd sizes.
PLAINLY = {"attn_implementation": "eager", "experts_implementation": "eager"}
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_WIDE = {**_SIZES, "intermediate_size": 24}
_TEXT = {"vocab_size": VOCABULARY, "max_position_embeddings": 40}
# Sizes are odd and unequal where they may be, so that no two axes can be mistaken for each other.
_DECODER = {
    **{"vocab_size": VOCABULARY, "max_position_embeddings": 300, "hidden_size": 20},
    **{"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
    **{"intermediate_size": 23, "rms_norm_eps": 0.02, "rope_theta": 70.0},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
_WINDOWS = {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1}
_GEMMA = {**_DECODER, "sliding_window": 5, "query_pre_attn_scalar": 3}
_EXPERTS = {"moe_intermediate_size": 7, "num_experts_per_tok": 3}
YARN = {
    "rope_type": "yarn",
    "factor": 6.0,
    "original_max_position_embeddings": 50,
    "beta_fast": 4.0,
}
MODERN = {
    "qwen2": _DECODER | _WINDOWS,
    "qwen3": _DECODER | _WINDOWS,
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.5},
    "gemma3_text": _GEMMA
    | {"sliding_window_pattern": 2, "rope_local_base_freq": 20.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    "olmo2": _DECODER,
    "qwen3_next": _DECODER
    | _EXPERTS
    | {"full_attention_interval": 2, "partial_rotary_factor": 0.5, "mlp_only_layers": [1]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3}
    | {"linear_key_head_dim": 5, "linear_value_head_dim": 7}
    | {"num_experts": 5, "shared_expert_intermediate_size": 9},
    "deepseek_v3": {key: value for key, value in _DECODER.items() if key != "head_dim"}
    | _EXPERTS
    | {"num_key_value_heads": 4, "kv_lora_rank": 9, "q_lora_rank": 11, "v_head_dim": 5}
    | {"qk_rope_head_dim": 6, "qk_nope_head_dim": 7, "first_k_dense_replace": 1}
    | {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "n_shared_experts": 2}
    | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    "gpt_oss": _DECODER
    | {"sliding_window": 5, "num_local_experts": 5, "num_experts_per_tok": 2}
    | {"swiglu_limit": 1.5, "swiglu_alpha": 1.2, "rope_scaling": YARN | {"truncate": False}},
    "gpt_neox": {**_WIDE, **_TEXT, "hidden_size": 40, "pad_token_id": 0}
    | {"rotary_pct": 0.6, "rotary_emb_base": 70.0},
    "mamba2": {"vocab_size": VOCABULARY, "hidden_size": 15, "num_hidden_layers": 2}
    | {"num_heads": 6, "head_dim": 5, "state_size": 7, "n_groups": 2, "conv_kernel": 3}
    | {"chunk_size": 16, "layer_norm_epsilon": 0.02},
    "modernbert": {**_WIDE, **_TEXT, "hidden_size": 24, "num_hidden_layers": 4}
    | {"local_attention": 6, "global_rope_theta": 70.0, "local_rope_theta": 20.0}
    | {
        "pad_token_id": 0,
        "bos_token_id": 2,
        "eos_token_id": 3,
        "cls_token_id": 2,
        "sep_token_id": 3,
    },
    "dinov2": {**_SIZES, "image_size": 15, "patch_size": 3, "mlp_ratio": 3},
    "bart": {"vocab_size": VOCABULARY, "max_position_embeddings": 150, "d_model": 18}
    | {"encoder_layers": 3, "encoder_attention_heads": 3, "encoder_ffn_dim": 23}
    | {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 21},
}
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
SETTINGS |= MODERN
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
    if kind in MODERN:
        settings = PLAINLY | settings
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SETTINGS[kind] | settings))
    model = getattr(transformers, class_name)(config).eval()
    with torch.no_grad():
        buffers = [it for name, it in model.named_buffers() if name.endswith("_bias")]
        for weight in (*model.parameters(), *buffers):
            weight.add_(torch.randn_like(weight) * 0.3)
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # at their first values, states would last a token or two
                weight.sub_(4)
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
    if len(model.options.stacks) > 1 and model.options.num_classes:
        inputs["input_ids"][:, [13, 18]] = 2  # BART's classifier reads the last end token
    elif len(model.options.stacks) > 1:
        inputs["decoder_input_ids"] = torch.randint(3, VOCABULARY, (2, 13))
    return inputs


def logits_of(theirs, inputs):
    """As tzoo gives them: starts and ends in one tensor, and no token global unless it is asked."""
    if "QuestionAnswering" not in type(theirs).__name__:
        return theirs(**inputs)[0]
    if theirs.config.model_type == "longformer":
        inputs = {"global_attention_mask": torch.zeros_like(inputs["input_ids"])} | inputs
    return torch.stack(theirs(**inputs)[:2], -1)


@torch.no_grad()
def assert_agree(ours, theirs, inputs=None):
    inputs = inputs or inputs_for(ours)
    assert_close(ours(**inputs), logits_of(theirs, inputs))


def assert_gradients_agree(ours, theirs, inputs, folder):
    """Of a random mix of the outputs. Loading their gradients as weights gives them our names."""
    held = theirs.state_dict(keep_vars=True)
    for name in held.keys() & {"final_logits_bias"}:
        held[name].requires_grad_()
    found, expected = ours(**inputs), theirs(**inputs)[0]
    assert_close(found, expected)
    mix = torch.randn_like(expected)
    found.backward(mix)
    expected.backward(mix)
    theirs.config.architectures = [type(theirs).__name__]
    theirs.config.save_pretrained(folder)
    gradients = {
        k: torch.zeros_like(v) if v.grad is None else v.grad.clone() for k, v in held.items()
    }
    save_file(gradients, folder / "model.safetensors")
    del gradients
    wanted = tzoo.load(f"hf:{folder}", dtype=found.dtype).state_dict()
    (folder / "model.safetensors").unlink()
    architecture = next(it for it in ARCHITECTURES if it.model_type == theirs.config.model_type)
    for name, weight in ours.named_parameters():
        gradient = wanted[name] - float(bool(re.fullmatch(architecture.zero_centred, name)))
        error = (weight.grad - gradient).abs().max() / gradient.abs().max().clamp(min=1e-30)
        assert error < 1e-4, name


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def with_tokenizer(class_name, folder, tokenizer=None, **settings):
    """A tiny checkpoint that reads text. `tokenizer` holds keys of its tokenizer_config.json."""
    size = write_tokenizer(MODEL_TYPES[class_name], folder, **tokenizer or {})
    tiny(class_name, folder, vocab_size=size, **settings)
    return str(folder)
