"""The packed copies that decoding reads, against the public call."""

import copy
import gc
import weakref

import pytest
import torch
from torch.nn import functional as F

import tzoo
from tzoo.blocks.linear import Linear
from tzoo.ops import onednn, prepacked

pytestmark = pytest.mark.skipif(not onednn.can_pack(torch.float32), reason="needs oneDNN")


def decoded(layer, x):
    with torch.inference_mode(), prepacked.PackedWeights().applied():
        return layer(x)


@pytest.fixture
def packs(monkeypatch):
    """A weak reference to each copy that is made."""
    made, pack = [], onednn.pack
    onednn.can_pack(torch.bfloat16)

    def noted(weight):
        made.append(weakref.ref(packed := pack(weight)))
        return packed

    monkeypatch.setattr(onednn, "pack", noted)
    return made


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("inputs", [256, 257])
def test_it_equals_the_public_call(dtype, inputs):
    layer, x = Linear(inputs, 515).to(dtype), torch.randn(3, 7, inputs, dtype=dtype)
    tolerance = 3e-2 if dtype == torch.bfloat16 else 1e-5
    for rows in (x, x[:, -1:], x[0, 0], x[:0], x.transpose(0, 1), x[:1].expand(2, -1, -1)):
        expected = F.linear(rows, layer.weight, layer.bias)
        torch.testing.assert_close(decoded(layer, rows), expected, atol=tolerance, rtol=0)


def test_it_follows_autocast():
    layer, x = Linear(256, 512), torch.randn(2, 256)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(decoded(layer, x), layer(x), atol=3e-2, rtol=0)
    torch.testing.assert_close(decoded(layer, x), layer(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.detach().mul_(2),
        lambda weight: weight.data[5, 7].add_(1),
        lambda weight: weight.data.copy_(weight.data.flip(0)),
        lambda weight: weight.data.copy_(weight.data.roll(2, 1)),
        lambda weight: weight.data.neg_(),
        lambda weight: weight.detach().numpy().__setitem__(3, 0),
        lambda weight: setattr(weight, "data", torch.randn(512, 256)),
    ],
)
def test_a_copy_is_reused_until_its_weight_changes(change, packs):
    layer, x = Linear(256, 512), torch.randn(2, 256)
    decoded(layer, x), decoded(layer, x)
    assert len(packs) == 1
    change(layer.weight)
    torch.testing.assert_close(decoded(layer, x), layer(x), atol=1e-4, rtol=0)


def test_copies_go_with_their_model_and_stay_out_of_its_state(packs):
    model = tzoo.build("decoder", vocab_size=600, dim=256, depth=1)
    ids, twin = torch.tensor([[1, 2, 3]]), copy.deepcopy(model).double()
    assert torch.equal(tzoo.generate(model, ids), tzoo.generate(twin, ids))
    assert packs and copy.deepcopy(model).state_dict().keys() == twin.state_dict().keys()
    del model
    gc.collect()
    assert not any(packed() is not None for packed in packs)
