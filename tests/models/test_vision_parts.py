import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tzoo
from tests.simulated import CUDA, watch
from tzoo.blocks import skipping
from tzoo.ops.host import upload
from tzoo.ops.tokens import Tokens

SIZES = {"image_size": (16, 24), "patch_size": 4, "dim": 16, "heads": 2, "depth": 2}
PIXELS = torch.randn(2, 3, 16, 24, generator=torch.Generator().manual_seed(0)).double()


def build(**options):
    return tzoo.build({"type": "vit", **SIZES, "init": "xavier", **options}).double()


def seen(model):
    with tzoo.record(model, "weights") as values:
        model(PIXELS)
    return [weights[0, 0] > 0 for weights in values.values()]


def swin_mask(rows, columns, size, shift):
    """Swin's own way: roll the image, cut it into windows, and mask what the roll has joined."""
    rolled = torch.arange(rows * columns).view(rows, columns).roll((-shift, -shift), (0, 1))
    wrapped = 2 * (torch.arange(rows) >= rows - shift)[:, None] + (
        torch.arange(columns) >= columns - shift
    )
    windows = (it.unfold(0, size, size).unfold(1, size, size) for it in (rolled, wrapped))
    mask = torch.zeros(rows * columns, rows * columns, dtype=torch.bool)
    for patches, regions in zip(*(it.reshape(-1, size**2) for it in windows), strict=True):
        mask[patches[:, None], patches] = regions[:, None] == regions
    return mask


@pytest.mark.parametrize("size", [2, 4])
def test_shifted_windows_alternate_as_swins_do(size):
    attention = [{"type": "shifted_window", "size": size}, "dense"]
    model = build(attention=attention, depth=5, cls_token=False, patch_size=2)
    for mask, shift in zip(seen(model)[::2], [0, size // 2, 0], strict=True):
        assert mask.equal(swin_mask(8, 12, size, shift))


def test_windows_that_could_never_move_are_refused():
    with pytest.raises(tzoo.TzooError, match="set shift"):
        build(attention="shifted_window", layer_groups=1)


def test_registers_are_further_tokens_without_positions_or_outputs():
    model = build(registers=3)
    x = torch.cat([model.cls.weight.expand(2, 1, -1), model.stem(PIXELS)], 1)
    x = x + model.stack.position.table.weight
    x = torch.cat([x, model.registers.weight.expand(2, -1, -1)], 1)  # their place does not matter
    torch.testing.assert_close(model(PIXELS), model.stack(x, Tokens.run(28, x.device))[:, :25])


def test_registers_see_and_are_seen_by_all_under_a_sparse_pattern():
    for mask in seen(build(registers=2, attention={"type": "shifted_window", "size": 2})):
        assert mask[:3].all() and mask[:, :3].all() and not mask[3:, 3:].all()


@pytest.mark.parametrize("pooling", ["cls", "mean", "last", "cls_mean", "attention"])
def test_skipping_unread_tokens_beside_registers_changes_nothing(pooling, monkeypatch):
    model = build(registers=2, num_classes=3, head={"type": "classifier", "pooling": pooling})
    wanted = model(PIXELS)
    monkeypatch.setattr(skipping, "_WORTH_SKIPPING", 1)
    monkeypatch.setattr(skipping, "_COPY_COST", 0)
    torch.testing.assert_close(model(PIXELS), wanted)


def test_a_trained_model_gains_registers_and_keeps_its_positions(tmp_path):
    tzoo.save(build(), tmp_path / "model")
    assert list(tzoo.load(tmp_path / "model", registers=4).changes) == ["registers.weight"]


def test_attention_pooling_equals_torchs_attention_over_the_real_tokens():
    head = {"type": "classifier", "pooling": "attention"}
    options = {"vocab_size": 5, "dim": 16, "heads": 2, "depth": 1, "init": "xavier"}
    model = tzoo.build("encoder", head=head, num_classes=3, **options).double()
    pool, theirs = model.head.attention, nn.MultiheadAttention(16, 2, batch_first=True).double()
    theirs.in_proj_weight.data = torch.cat([torch.eye(16), pool.key_value.weight])
    theirs.out_proj.load_state_dict(pool.output.state_dict())
    ids, mask = torch.randint(5, (2, 7)), torch.arange(7) < torch.tensor([[7], [4]])
    with tzoo.record(model, "output") as values:
        found = model(ids, mask)
    hidden = values["stack.output"]
    x = theirs(pool.query.weight.expand(2, 1, -1), hidden, hidden, ~mask)[0][:, 0]
    torch.testing.assert_close(
        found, model.head.output(x + pool.down(F.gelu(pool.up(pool.norm(x)))))
    )


WITH_ALL = {"registers": 2, "num_classes": 3, "attention": {"type": "shifted_window", "size": 2}}


@pytest.mark.simulated
@pytest.mark.parametrize("pooling", ["attention", "cls_mean"])
def test_no_vision_part_waits_for_a_device(pooling):
    model = build(head={"type": "classifier", "pooling": pooling}, **WITH_ALL).float().cuda()
    pixels, targets = upload(PIXELS.float(), CUDA), upload(torch.tensor([0, 2]), CUDA)
    with watch() as seen, torch.autocast("cuda", torch.bfloat16):
        model(pixels, targets=targets).backward()
    assert not seen.syncs


@pytest.mark.slow
def test_the_vision_parts_are_one_graph_and_pass_the_checks():
    options = WITH_ALL | {"head": {"type": "classifier", "pooling": "attention"}}
    model = build(**options)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(PIXELS), model(PIXELS))
    assert tzoo.check("model/vit", options=options, skip=["compile", "cuda"]).having("passed")
