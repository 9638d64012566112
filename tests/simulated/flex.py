"""A stand-in for compiled FlexAttention. It trusts the block lists as the real kernel does."""

import torch
from torch.nn.attention.flex_attention import AuxOutput

from tests.simulated.watching import note_attention, unwatched


def flex_attention(
    query, key, value, score_mod=None, block_mask=None, scale=None, enable_gqa=False, **options
):
    if options.keys() - {"kernel_options", "return_aux"}:
        raise NotImplementedError(f"the stand-in for FlexAttention lacks {options}")
    if min(query.shape[-1], value.shape[-1]) < 16 or query.dtype == torch.float64:
        raise NotImplementedError("FlexAttention needs heads of 16 or more, in 32 bits or fewer")
    if {key.dtype, value.dtype} != {query.dtype} or not (
        enable_gqa or key.size(1) == query.size(1)
    ):
        raise ValueError("FlexAttention needs one dtype, and enable_gqa for fewer key heads")
    groups, blocks = query.shape[1] // key.shape[1], None
    with unwatched(), torch.autocast("cuda", enabled=False):
        k, v = (x.float().repeat_interleave(groups, 1) for x in (key, value))
        scores = query.float() @ k.mT * (scale or query.shape[-1] ** -0.5)
        sides = (torch.arange(size, device=query.device) for size in scores.shape)
        places = [side.view(-1, *[1] * (3 - axis)) for axis, side in enumerate(sides)]
        if score_mod:
            scores = score_mod(scores, *places).float()
        if block_mask is not None:
            allowed, blocks = _allowed(block_mask, places, scores.shape)
            scores = scores.masked_fill(~allowed, -torch.inf)
        keyless = scores.isneginf().all(-1, keepdim=True)  # they give zero, and so are not noted
        scores = scores.masked_fill(keyless, 0)
        out = (scores.softmax(-1).masked_fill(keyless, 0) @ v).to(query.dtype)
        sums = scores.logsumexp(-1).masked_fill(keyless[..., 0], -torch.inf)
    note_attention("flex", "triton", query, key, blocks=blocks)
    return (out, AuxOutput(lse=sums)) if options.get("return_aux") else out


def _allowed(mask, places, shape):
    """Full blocks skip `mask_mod`, and blocks that are not listed are never read."""
    if tuple(mask.seq_lengths) != shape[2:]:
        raise ValueError(f"block_mask was made for {mask.seq_lengths}, not for {shape[2:]}")
    (height, width), (_, _, query, key) = mask.BLOCK_SIZE, places
    grid = -(-shape[2] // height), -(-shape[3] // width)
    partial = _listed(mask.kv_num_blocks, mask.kv_indices, *grid)
    full = torch.zeros_like(partial)
    if mask.full_kv_num_blocks is not None:
        full = _listed(mask.full_kv_num_blocks, mask.full_kv_indices, *grid)
    if (full + partial).max() > 1:
        raise ValueError("a block is listed twice")
    if mask.q_num_blocks is not None:  # the backward pass reads these
        by_key = _listed(mask.q_num_blocks, mask.q_indices, *grid[::-1])
        if mask.full_q_num_blocks is not None:
            by_key = by_key + 2 * _listed(mask.full_q_num_blocks, mask.full_q_indices, *grid[::-1])
        if (by_key.mT != partial + 2 * full).any():
            raise ValueError("the lists by key differ from the lists by query")
    counts = int(full.sum()), int(partial.sum()), int((full + partial == 0).sum())
    full, partial = (it.bool()[:, :, query // height, key // width] for it in (full, partial))
    return full | (partial & mask.mask_mod(*places)), counts


def _listed(counts, indices, rows, columns):
    """How often each block is listed: (batch or 1, heads or 1, rows, columns)."""
    if {counts.dtype, indices.dtype} != {torch.int32} or not (counts.is_cuda and indices.is_cuda):
        raise ValueError("block lists must be int32, on the device")
    used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    blocks = torch.arange(columns, device=indices.device)
    return ((indices[..., None] == blocks) & used[..., None]).sum(-2)[:, :, :rows]
