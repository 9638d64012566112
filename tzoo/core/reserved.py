"""The built-in names that a user cannot take: the defaults, and those of the first release.

Any other built-in name gives way to a user's. So tzoo can add names without breaking the registries
and stored models of those who chose them first.
"""

_RESERVED = {
    "model": "encoder decoder seq2seq vit dual_encoder transformer_base gpt2 bert_base distilbert "
    "albert_base tinybert t5_small vit_base longformer_base bigbird_base reformer transformer_xh "
    "llama_style gpt_tiny llama_tiny bert_tiny transformer_tiny vit_tiny",
    "attention": "dense sliding_window longformer bigbird lsh neighbourhood prefix top_k "
    "segment_memory linear",
    "projection": "standard",
    "block": "standard",
    "parametrization": "standard",
    "position": "none learned sinusoidal sinusoidal_2d rotary rotary_2d alibi relative",
    "feedforward": "mlp gated moe",
    "norm": "layer_norm rms_norm",
    "stem": "patch conv backbone",
    "head": "none lm classifier token_classifier",
    "init": "normal xavier fan_in",
    "task": "causal_lm masked_lm span_corruption seq2seq classification token_classification "
    "regression contrastive distillation",
    "recipe": "soft_targets distilbert tinybert alone",
    "metric": "loss perplexity bits_per_byte accuracy macro_f1 entity_f1 bleu chrf exact_match "
    "rmse pearson caption_recall caption_recall_5 image_recall image_recall_5",
    "data": "text table parallel images captions class_captions graphs mix python_docs shakespeare "
    "multi30k sst2 mnist fashion_mnist cifar10 cifar100 recall copy two_hop nested",
    "tokenizer": "char byte bpe",
    "optimizer": "adamw muon sgd",
    "schedule": "cosine linear inverse_sqrt constant",
}


def is_reserved(kind: str, name: str) -> bool:
    return name in _RESERVED.get(kind, "").split()
