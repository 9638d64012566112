"""The simulated device itself: the other tests prove nothing unless it catches these."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.varlen import varlen_attn

from tests.simulated import CUDA, watch

pytestmark = pytest.mark.simulated

WAITS = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "bincount": lambda x: x.bincount(),
    "repeat": lambda x: x.repeat_interleave(x),
    "download": lambda x: x.cpu(),
    "upload": lambda x: torch.ones(2).to(x.device),
    "literal": lambda x: torch.tensor([1.0], device=x.device),
    "list index": lambda x: x[[0, 1]],
    "tensor slice": lambda x: x[: x[1]],
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_counted_with_its_line(name):
    x = torch.arange(4, device=CUDA)
    with watch() as seen:
        WAITS[name](x)
    line = WAITS[name].__code__.co_firstlineno
    assert [sync.split()[0] for sync in seen.syncs.elements()] == [
        f"tests/simulated/test_device.py:{line}"
    ]


def test_devices_cannot_be_mixed():
    with pytest.raises(RuntimeError, match="one device"):
        torch.ones(2, device=CUDA) + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        torch.ones(2, device=CUDA).numpy()


def assert_equals_cpu(on_device, on_cpu, inputs, dtype):
    """In outputs and gradients. Returns what the device saw."""
    results = []
    with watch() as seen:
        for function, device, kind in ((on_device, CUDA, dtype), (on_cpu, "cpu", torch.float32)):
            leaves = [x.to(dtype).to(device, kind).requires_grad_() for x in inputs]
            out = function(*leaves)
            found = [out, *torch.autograd.grad(out.float().square().sum(), leaves)]
            results.append([x.cpu().float() for x in found])
    torch.testing.assert_close(*results, rtol=0.03, atol=0.05)
    return seen


@pytest.mark.parametrize(
    ("card", "dtype", "masked", "backend"),
    [
        ("H100", torch.bfloat16, False, "cudnn"),
        ("H100", torch.bfloat16, True, "cudnn"),
        ("H100", torch.float32, False, "efficient"),
        ("A100", torch.bfloat16, False, "flash"),
        ("A100", torch.bfloat16, True, "efficient"),
        ("T4", torch.float16, False, "efficient"),
        ("T4", torch.bfloat16, False, "math"),
    ],
)
def test_torch_chooses_the_backend_of_the_card(card, dtype, masked, backend):
    def attend(q, k, v):
        mask = (torch.arange(24, device=q.device) % 3 > 0).expand(24, 24) if masked else None
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=not masked)

    seen = assert_equals_cpu(attend, attend, torch.randn(3, 2, 2, 24, 16), dtype)
    assert seen.kernels == {f"sdpa:{backend}"}


def test_keyless_rows_are_counted():
    q = torch.randn(1, 1, 8, 16, device=CUDA, dtype=torch.bfloat16)
    with watch() as seen:
        F.scaled_dot_product_attention(q, q, q, q.new_ones(8, 8).tril(-2).bool())
    assert [call.keyless_rows for call in seen.attention] == [2]


def test_variable_length_attention_keeps_documents_apart():
    def by_borders(q, k, v):
        borders = torch.tensor([0, 5, 12], dtype=torch.int32, device=CUDA)
        return varlen_attn(q, k, v, borders, borders, 7, 7, window_size=(2, 0))

    def by_mask(*inputs):
        second = torch.arange(12) >= 5
        mask = (second == second[:, None]).tril().triu(-2)
        heads = (x.transpose(0, 1) for x in inputs)
        return F.scaled_dot_product_attention(*heads, mask).transpose(0, 1)

    seen = assert_equals_cpu(by_borders, by_mask, torch.randn(3, 12, 2, 16), torch.bfloat16)
    assert seen.kernels == {"varlen:flash"}


def test_flex_masks_partial_blocks_only_and_skips_the_unlisted():
    def by_blocks(q, k, v):
        lists = [[1, 1], [[0, 0], [1, 0]], [0, 1], [[0, 0], [0, 0]]]
        lists = [torch.tensor(it, dtype=torch.int32, device=CUDA)[None, None] for it in lists]
        mask = flex.BlockMask.from_kv_blocks(*lists, 4, lambda row, head, i, j: i == j, (8, 8))
        return flex.flex_attention(q, k, v, block_mask=mask)

    def by_mask(q, k, v):
        mask = torch.eye(8, dtype=torch.bool)
        mask[4:, :4] = True
        return F.scaled_dot_product_attention(q, k, v, mask)

    seen = assert_equals_cpu(by_blocks, by_mask, torch.randn(3, 1, 2, 8, 16), torch.float32)
    assert [call.blocks for call in seen.attention] == [(1, 2, 1)]


@pytest.mark.parametrize(("card", "waits"), [("H100", 0), ("A100", 1)])
def test_a_grouped_product_waits_on_cards_without_its_kernel(card, waits):
    x, weights = (torch.randn(size).to(CUDA, torch.bfloat16) for size in [(6, 16), (2, 16, 8)])
    ends = torch.tensor([2, 6], dtype=torch.int32, device=CUDA)
    with watch() as seen:
        out = F.grouped_mm(x, weights, offs=ends)
    assert seen.syncs.total() == waits
    torch.testing.assert_close(out[2:].cpu(), (x[2:] @ weights[1]).cpu())
