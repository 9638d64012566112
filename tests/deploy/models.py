"""Tiny models whose weights are large enough for attention to matter."""

import torch

import tzoo
from tzoo.core import registry

SIZES = {"dim": 16, "depth": 1, "heads": 2, "init": {"type": "normal", "std": 0.3}}
TEXT = {"vocab_size": 50}
OWN = {
    "encoder": TEXT | {"head": "lm"},
    "decoder": TEXT,
    "seq2seq": TEXT,
    "vit": {"image_size": 16, "num_classes": 3},
}
FAMILIES = list(OWN)
# Small enough to hide keys at 33 tokens, and among 16 patches.
NARROW = {
    "sliding_window": {"window": 6},
    "longformer": {"window": 4, "dilation": 2, "global_projections": True},
    "bigbird": {"block_size": 2, "global_blocks": 1, "random_blocks": 2},
    "lsh": {"window": 4, "buckets": 4},
    "neighbourhood": {"size": 3},
    "shifted_window": {"size": 3, "shift": 1},
    "prefix": {"length": 5},
    "top_k": {"k": 3},
    "segment_memory": {"segment": 4, "memory": 3},
}


def tiny(family, **options):
    if isinstance(name := options.get("attention"), str):
        options["attention"] = {"type": name, **NARROW.get(name, {})}
    return tzoo.build(family, **SIZES | OWN[family] | options).eval()


def registered(kind):
    return [name for name, entry in registry.entries(kind).items() if entry.built_in]


def example(family, batch, length):
    """In turn, rows are whole, padded on the right and on the left. The sixth is all padding."""
    if family == "vit":
        return {"pixel_values": torch.randn(batch, 3, 16, 16)}
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1::3, length - length // 3 :] = mask[2::3, : length // 2] = mask[5:6] = 0
    inputs = {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask}
    if family == "seq2seq":
        inputs["decoder_input_ids"] = torch.randint(50, (batch, length // 2 + 1))
    return inputs


def share(found, expected):
    """The largest difference, as a share of the largest value."""
    expected = expected.detach()
    assert found.shape == expected.shape
    return float((torch.as_tensor(found).detach() - expected).abs().max() / expected.abs().max())
