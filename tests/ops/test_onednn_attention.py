import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import tzoo
from tzoo.ops import onednn, onednn_attention

pytestmark = pytest.mark.skipif(not onednn.can_pack(torch.float32), reason="needs oneDNN")


@settings(max_examples=25)
@given(
    st.sampled_from([1, 15, 16, 17, 50]),
    st.sampled_from([None, 1, 37]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([0, 1500, 2**24]),
)
def test_it_equals_torch_whichever_weights_it_keeps(length, keys, key_heads, kept):
    shapes = [(2, length, 4, 6), *[(2, keys or length, key_heads, 6)] * 2]
    inputs = [torch.randn(shape).transpose(1, 2).requires_grad_() for shape in shapes]
    upstream, causal = torch.randn_like(inputs[0]), keys is None
    wide = (x.double() for x in inputs)
    wanted = F.scaled_dot_product_attention(*wide, is_causal=causal, scale=0.7, enable_gqa=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onednn_attention, "HEIGHT", 16)
        patch.setattr(onednn_attention, "KEPT_SCORES", kept)
        outputs = onednn_attention.attend(*inputs, causal, 0.7), wanted.float()
        found, expected = ((it, torch.autograd.grad(it, inputs, upstream)) for it in outputs)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["decoder", "encoder"])
def test_a_long_row_trains_by_it_with_the_same_gradients(family, monkeypatch):
    sizes = {"vocab_size": 9, "dim": 8, "depth": 1, "heads": 2, "kv_heads": 1, "head_dim": 16}
    model, ids = tzoo.build(family, init="xavier", **sizes), torch.randint(9, (1, 300))
    calls, attend, gradients = [], onednn_attention.attend, []
    monkeypatch.setattr(onednn_attention, "attend", lambda *it: calls.append(1) or attend(*it))
    monkeypatch.setattr(onednn_attention, "LEAST_HEAD", 1)
    for outruns in (False, True):
        monkeypatch.setattr(onednn, "OUTRUNS_MKL", outruns)
        gradients.append(torch.autograd.grad(model(ids).sin().mean(), list(model.parameters())))
        assert len(calls) == outruns
    torch.testing.assert_close(*gradients)
