"""A training step at 4,096 tokens beside `transformers`' Longformer, BigBird and Reformer.

Each encoder has 2 layers, dim 256, 4 heads, feed-forward 1,024 and no dropout, and takes an AdamW
step on the mean square of its hidden states. Both sides use one precision and as many keys per
query. Neither is compiled.
"""

import sys
from functools import partial

import torch
from harness import DEVICE, race

import tzoo
from tzoo.ops.hardware import keep_freed_memory

VOCAB, DIM, DEPTH, HEADS, HIDDEN, LENGTH = 1000, 256, 2, 4, 1024, 4096

PATTERNS = {
    "longformer": {"window": 512, "global_tokens": 1, "global_projections": True},
    "bigbird": {"block_size": 64, "window_blocks": 3, "global_blocks": 2, "random_blocks": 3},
    "lsh": {"buckets": 64, "window": 128, "hashes": 2},  # a chunk of 64 and the one before it
}


def ours(name):
    keep_freed_memory()  # as `tzoo.train` does
    sizes = {"vocab_size": VOCAB, "dim": DIM, "depth": DEPTH, "heads": HEADS, "max_length": LENGTH}
    sizes["feedforward"] = {"activation": "relu" if name == "lsh" else "gelu"}  # as the peer's
    attention = {"type": name, **PATTERNS[name]}
    model = tzoo.build("encoder", attention=attention, position="learned", **sizes)
    return model, model


def theirs(name):
    import transformers

    shared = {"vocab_size": VOCAB, "hidden_size": DIM, "num_attention_heads": HEADS}
    shared |= {"hidden_dropout_prob": 0.0, "max_position_embeddings": LENGTH + 2}
    bert = {"num_hidden_layers": DEPTH, "intermediate_size": HIDDEN}
    bert |= shared | {"attention_probs_dropout_prob": 0.0}
    arguments = {}
    if name == "longformer":
        config = transformers.LongformerConfig(attention_window=512, **bert)
        arguments["global_attention_mask"] = (torch.arange(LENGTH, device=DEVICE) == 0).long()[None]
    elif name == "bigbird":
        config = transformers.BigBirdConfig(block_size=64, num_random_blocks=3, **bert)
    else:
        lsh = {"attn_layers": ["lsh"] * DEPTH, "num_buckets": 64, "num_hashes": 2}
        sizes = {"attention_head_size": DIM // HEADS, "feed_forward_size": HIDDEN}
        config = transformers.ReformerConfig(axial_pos_embds=False, **lsh, **sizes, **shared)
    model = transformers.AutoModel.from_config(config)
    return model, lambda ids: model(ids, **arguments).last_hidden_state


def contender(make, name, dtype, ticks):
    model, hidden_of = make(name)
    # transformers' BigBird fails under autocast, so there both sides hold their weights in bf16.
    mixed = dtype != torch.float32 and name != "bigbird"
    model.to(DEVICE, torch.float32 if mixed else dtype).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.randint(3, VOCAB, (1, LENGTH), device=DEVICE)
    for _ in ticks:
        with torch.autocast(DEVICE.type, dtype, enabled=mixed):
            loss = hidden_of(ids).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()


if __name__ == "__main__":
    for name in sys.argv[1:] or PATTERNS:
        for dtype in (torch.float32, torch.bfloat16):
            sides = {"tzoo": ours, "transformers": theirs}
            contenders = {
                side: partial(contender, make, name, dtype) for side, make in sides.items()
            }
            race(f"{name} in {dtype}", contenders, turns=7, repeats=1)
