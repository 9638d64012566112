"""What every family promises, whatever its pattern and position."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tzoo
from tzoo.blocks.cache import Cache
from tzoo.core import registry
from tzoo.core.options import choose

SMALL = {
    "sliding_window": {"window": 5},
    "longformer": {"window": 4, "dilation": 2, "global_projections": True},
    "bigbird": {"block_size": 3, "global_blocks": 1, "random_blocks": 1},
    "lsh": {"buckets": 4, "window": 3},
    "prefix": {"length": 4},
    "segment_memory": {"segment": 4, "memory": 6},
}


def for_text(kind):
    return [name for name in registry.entries(kind) if not choose(kind, name).needs_grid]


BLOCKS = [{"attention": {"type": name, **SMALL.get(name, {})}} for name in for_text("attention")]
BLOCKS += [{"position": name} for name in for_text("position")]
BLOCKS += [{"attention": ["dense", {"type": "sliding_window", "window": 3}]}]
each_block = pytest.mark.parametrize("block", BLOCKS, ids=str)
each_family = pytest.mark.parametrize("family", ["encoder", "decoder", "seq2seq"])


def build(family, **options):
    defaults = {"vocab_size": 11, "dim": 16, "depth": 2, "heads": 2, "init": {"std": 0.3}}
    return tzoo.build(family, **defaults | options).double().eval()


def run(model, ids, **layout):
    """A seq2seq model gets the same tokens on both sides."""
    if hasattr(model, "decoder"):
        layout |= {f"decoder_{key}": value for key, value in {"input_ids": ids, **layout}.items()}
    return model(ids, **layout)


@each_block
@pytest.mark.parametrize("kernel", ["auto", "tiled"])
def test_a_future_token_moves_no_earlier_output(block, kernel):
    without_softmax = [{"type": name} for name in ("linear", "gated_delta", "mamba2")]
    kernel = "auto" if block.get("attention") in without_softmax else kernel
    model, ids = build("decoder", kernel=kernel, **block), torch.randint(11, (2, 100))
    changed = torch.cat([ids[:, :41], (ids[:, 41:] + 1) % 11], 1)
    before, after = model(ids), model(changed)
    torch.testing.assert_close(after[:, :41], before[:, :41])
    assert not torch.allclose(after[:, 41], before[:, 41])


@each_block
@each_family
def test_padded_and_packed_sequences_give_what_they_give_alone(block, family):
    model, ids = build(family, **block), torch.randint(11, (3, 40))
    segments = torch.tensor([[0] * 9 + [1] * 31, [1] * 28 + [0] * 12, [7] * 17 + [3] * 23])
    packed = run(model, ids, segment_ids=segments)
    padded = run(model, ids[:2], attention_mask=segments[:2])
    for row, name in [(0, 1), (1, 1), (2, 7), (2, 3)]:
        own = segments[row] == name
        alone = run(model, ids[row, own][None])[0]
        torch.testing.assert_close(packed[row, own], alone)
        if row < 2:
            torch.testing.assert_close(padded[row, own], alone)


@each_block
@each_family
def test_a_row_of_padding_has_finite_outputs_and_gradients(block, family):
    model, ids = build(family, **block).float(), torch.randint(11, (2, 20))
    out = run(model, ids, attention_mask=torch.tensor([[1], [0]]).expand(2, 20))
    out.sum().backward()
    assert out.isfinite().all()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@each_block
@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_cached_decoding_equals_the_full_pass(block, padded):
    model, ids = build("decoder", **block), torch.randint(11, (3, 60))
    mask = torch.ones(3, 60, dtype=torch.bool)
    if padded:
        mask[0, :6] = mask[1, 8:24] = False
    cache, sizes = Cache(), [13, 1, 1, 7, *[1] * 18, 20]
    pieces = zip(ids.split(sizes, 1), mask.split(sizes, 1), strict=True)
    cached = torch.cat([model(*piece, cache=cache) for piece in pieces], 1)
    torch.testing.assert_close(cached[mask], model(ids, mask)[mask])


@torch.no_grad()
def test_windowed_decoding_uses_constant_memory():
    model, cache = build("decoder", attention={"type": "sliding_window", "window": 8}), Cache(1000)
    model(torch.ones(1, 300, dtype=torch.long), cache=cache)
    sizes = set()
    for _ in range(60):
        model(torch.ones(1, 1, dtype=torch.long), cache=cache)
        sizes.add(cache.nbytes)
    assert max(sizes) <= 2 * 8 * (
        2 * 2 * 16 * 8
    )  # twice the window, in 2 layers of float64 k and v


def test_a_prefix_cannot_be_split_over_cached_calls():
    model, cache = build("decoder", attention={"type": "prefix", "length": 4}), Cache()
    model(torch.ones(1, 2, dtype=torch.long), cache=cache)
    with pytest.raises(tzoo.TzooError, match="give all of it in the first"):
        model(torch.ones(1, 1, dtype=torch.long), cache=cache)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [("cls", lambda h: h[0]), ("last", lambda h: h[-1]), ("mean", lambda h: h.mean(0))],
)
def test_pooling_reads_only_real_tokens(pooling, pool):
    model = build("encoder", num_classes=3, head={"type": "classifier", "pooling": pooling})
    ids, mask = torch.randint(11, (2, 6)), torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]])
    logits, head, model.head = model(ids, mask), model.head, None
    expected = [head.output(pool(model(ids[row, mask[row] > 0][None])[0])) for row in range(2)]
    torch.testing.assert_close(logits, torch.stack(expected))


@pytest.mark.parametrize(
    "options",
    [{}, {"embedding_dim": 4}, {"head": {"tied": False, "bias": True, "transform": "gelu"}}],
)
def test_targets_give_the_loss_of_the_logits(options):
    model, ids = build("decoder", **options), torch.randint(11, (2, 9))
    targets = ids.where(torch.rand(2, 9) < 0.5, -100)
    losses = F.cross_entropy(model(ids).mT, targets, reduction="none")
    torch.testing.assert_close(model(ids, targets=targets), losses.sum())
    torch.testing.assert_close(model(ids, targets=targets, score=True)[0], losses)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": torch.zeros(1, 9, dtype=torch.long)}, "9 tokens.*max_length = 8"),
        ({"input_ids": torch.tensor([[11]])}, "token id 11 .* vocab_size of 11"),
        ({"input_ids": torch.tensor([[-1]])}, "token id -1"),
        ({"input_ids": torch.zeros(3, dtype=torch.long)}, r"shape \(batch, length\)"),
        ({"input_ids": torch.tensor([[1]]), "attention_mask": torch.ones(1, 2)}, "attention_mask"),
        ({"input_ids": torch.tensor([[1]]), "prefix_lengths": 1}, "attention: prefix"),
    ],
)
def test_a_faulty_input_is_named_with_its_limit(arguments, message):
    with pytest.raises(tzoo.TzooError, match=message):
        build("decoder", position="learned", max_length=8)(**arguments)


def test_only_learned_positions_tie_a_vit_to_one_image_size():
    pixels = torch.randn(1, 3, 8, 12)
    assert tzoo.build("vit", image_size=8, dim=16, position="rotary_2d")(pixels).shape == (1, 7, 16)
    with pytest.raises(tzoo.TzooError, match="image_size"):
        tzoo.build("vit", image_size=8, dim=16)(pixels)


@each_block
def test_building_and_running_leave_the_seeds_of_python_and_numpy_alone(block):
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    build("decoder", dropout=0.1, **block).train()(torch.ones(1, 30, dtype=torch.long))
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


def test_tied_weights_stay_tied_after_saving_and_loading(tmp_path):
    tzoo.save(build("decoder"), tmp_path / "model")
    model = tzoo.load(tmp_path / "model")
    with torch.no_grad():
        model.embedding.table.weight[5] = 0
    assert (model(torch.ones(1, 3, dtype=torch.long))[..., 5] == 0).all()
