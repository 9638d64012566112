"""Plain CPU formulas for the operators that exist only on CUDA, or differ there."""

from functools import partial
from itertools import pairwise

import torch

from tests.simulated.cards import capability
from tests.simulated.watching import note_attention, note_sync

aten = torch.ops.aten
STAND_INS = {}
"""By operator or overload. Each takes and returns the CPU tensors that hold the values."""
_NOTHING = torch.empty(0)


def stands_in_for(*operators):
    """The function gets every argument of the operator's schema, by name."""

    def register(function):
        for operator in operators:
            STAND_INS[operator] = partial(_call_by_name, function, operator._schema.arguments)
        return function

    return register


def _call_by_name(function, parameters, *args, **kwargs):
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return function(**defaults | dict(zip(defaults, args, strict=False)) | kwargs)


# Attention


class _Formula:
    """Attention and its gradients, on (batch, heads, length, width). `seed` decides dropout."""

    def __init__(self, q, k, v, bias, scale, dropout, seed):
        self.dtype, self.groups = q.dtype, q.shape[1] // k.shape[1]
        self.q = q.float()
        self.k, self.v = (x.float().repeat_interleave(self.groups, 1) for x in (k, v))
        self.scale = scale or q.shape[-1] ** -0.5
        self.scores = scores = self.q @ self.k.mT * self.scale + bias
        self.weights = scores.softmax(-1).where(~scores.isneginf().all(-1, keepdim=True), 0)
        self.kept = 1
        if dropout:
            draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
            self.kept = (draws >= dropout) / (1 - dropout)

    def output(self):
        return (self.weights * self.kept @ self.v).to(self.dtype)

    def gradients(self, d_out, out, logsumexp=None):
        """Of q, k, v and the bias. Like the real kernels, it trusts the results it is given."""
        if logsumexp is not None:
            self.weights = (self.scores - logsumexp[..., None]).exp()
        d_weights = d_out.float() @ self.v.mT * self.kept
        d_scores = self.weights * (d_weights - (d_out.float() * out).sum(-1, keepdim=True))
        d_k, d_v = d_scores.mT @ self.q * self.scale, (self.weights * self.kept).mT @ d_out.float()
        d_k, d_v = (d.unflatten(1, (-1, self.groups)).sum(2) for d in (d_k, d_v))
        return tuple(d.to(self.dtype) for d in (d_scores @ self.k * self.scale, d_k, d_v, d_scores))


def _band(queries, keys, left, right, offset=0):
    """The bias that lets a query see `left` keys back and `right` ahead; -1 or None is all."""
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - offset
    left, right = (torch.inf if side in (None, -1) else side for side in (left, right))
    return torch.where((-ahead <= left) & (ahead <= right), 0.0, -torch.inf)


def _seed(dropout):
    return torch.randint(2**31, ()) if dropout else torch.tensor(0)


def _sdpa(seed, query, key, value, dropout_p, is_causal, scale, attn_bias=None, **_):
    bias = _band(query.shape[2], key.shape[2], None, 0 if is_causal else None)
    bias = bias if attn_bias is None else bias + attn_bias
    return _Formula(query, key, value, bias, scale, dropout_p, seed)


def keyless_rows(mask):
    hidden = ~mask if mask.dtype == torch.bool else mask < -1e4
    return int(hidden.all(-1).sum())


def _sdpa_forward(backend, **call):
    q, mask, seed = call["query"], call.get("attn_bias"), _seed(call["dropout_p"])
    if mask is not None and mask.stride(-1) != 1:
        raise RuntimeError("(*bias): last dimension must be contiguous")
    facts = {"causal": call["is_causal"], "dropout": call["dropout_p"]}
    if mask is not None:
        facts |= {"masked": True, "keyless_rows": keyless_rows(mask)}
    note_attention("sdpa", backend, q, call["key"], **facts)
    # The fused kernels write the heads of a token side by side.
    out = _sdpa(seed, **call).output().transpose(1, 2).contiguous().transpose(1, 2)
    if backend == "efficient":
        return out, _NOTHING, seed, _NOTHING
    sizes = q.shape[2], call["key"].shape[2]
    return out, _NOTHING, _NOTHING, _NOTHING, *sizes, seed, _NOTHING, _NOTHING


def _sdpa_backward(philox_seed, grad_out=None, grad_out_=None, grad_input_mask=(), **call):
    formula = _sdpa(philox_seed, **call)
    *gradients, d_bias = formula.gradients(grad_out_ if grad_out is None else grad_out, call["out"])
    return (*gradients, *[d_bias if wanted else None for wanted in grad_input_mask[3:]])


for _backend in ("flash", "efficient", "cudnn"):
    _name = f"_scaled_dot_product_{_backend}_attention"
    stands_in_for(getattr(aten, _name).default)(partial(_sdpa_forward, _backend))
    stands_in_for(getattr(aten, f"{_name}_backward").default)(_sdpa_backward)


def _documents(seed, query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, **call):
    """Each document's queries, keys and formula, in tensors of (tokens, heads, width)."""
    if cum_seq_q is None or {cum_seq_q.dtype, cum_seq_k.dtype} != {torch.int32}:
        raise RuntimeError("cu_seqlens must have dtype int32")
    left = call.get("window_size_left")
    right = 0 if call["is_causal"] else call.get("window_size_right")
    spans = zip(pairwise(cum_seq_q.tolist()), pairwise(cum_seq_k.tolist()), strict=True)
    for number, (rows, columns) in enumerate((slice(*a), slice(*b)) for a, b in spans):
        q, k, v = (x.transpose(0, 1)[None] for x in (query[rows], key[columns], value[columns]))
        if q.shape[2] > max_q or k.shape[2] > max_k:
            raise RuntimeError("a document is longer than max_q or max_k")
        # This kernel aligns the last query with the last key.
        bias = _band(q.shape[2], k.shape[2], left, right, k.shape[2] - q.shape[2])
        yield (
            rows,
            columns,
            _Formula(q, k, v, bias, call["scale"], call["dropout_p"], seed + number),
        )


def _varlen_forward(backend, **call):
    q, seed = call["query"], _seed(call["dropout_p"])
    if capability() < (8, 0):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if q.dtype.itemsize != 2 or {call["key"].dtype, call["value"].dtype} != {q.dtype}:
        raise RuntimeError("FlashAttention only supports fp16 and bf16 data type")
    if q.shape[-1] % 8 or q.shape[-1] > 256 or call["value"].shape[-1] != q.shape[-1]:
        raise RuntimeError("FlashAttention needs one head size, a multiple of 8 up to 256")
    if any(call[name].stride(-1) != 1 for name in ("query", "key", "value")):
        raise RuntimeError("Input tensor must have contiguous last dimension")
    if any(call.get(name) is not None for name in ("seqused_k", "alibi_slopes", "block_table")):
        raise NotImplementedError("the stand-in for variable-length attention lacks that option")
    out, keyless = torch.full_like(q, torch.nan), 0  # rows of no document are never written
    sums = torch.full((q.shape[1], len(q)), torch.nan)
    for rows, columns, formula in _documents(seed, **call):
        out[rows] = formula.output()[0].transpose(0, 1)
        sums[:, rows] = formula.scores[0].logsumexp(-1)
        keyless += (rows.stop - rows.start) * (columns.start == columns.stop)
    facts = {"causal": call["is_causal"], "dropout": call["dropout_p"], "keyless_rows": keyless}
    note_attention("varlen", backend, q, call["key"], **facts)
    if backend == "flash":
        return out, sums, seed, _NOTHING, _NOTHING
    return out, sums, _NOTHING, _NOTHING, call["max_q"], call["max_k"], seed, _NOTHING, _NOTHING


stands_in_for(aten._flash_attention_forward.default)(partial(_varlen_forward, "flash"))
stands_in_for(aten._cudnn_attention_forward.default)(partial(_varlen_forward, "cudnn"))


@stands_in_for(aten._flash_attention_backward.default, aten._cudnn_attention_backward.default)
def _varlen_backward(grad_out, out, logsumexp, rng_state=None, philox_seed=None, **call):
    seed = int(philox_seed if rng_state is None else rng_state) if call["dropout_p"] else 0
    d_q, d_k, d_v = (torch.full_like(call[name], torch.nan) for name in ("query", "key", "value"))
    for rows, columns, formula in _documents(seed, **call):
        given = (x[rows].transpose(0, 1)[None] for x in (grad_out, out))
        found = formula.gradients(*given, logsumexp[:, rows])
        d_q[rows], d_k[columns], d_v[columns] = (d[0].transpose(0, 1) for d in found[:3])
    return d_q, d_k, d_v


# The others


@stands_in_for(aten._grouped_mm.default)
def _grouped_product(self, mat2, offs, bias, out_dtype):
    """Where there is no kernel for it, torch reads the offsets and loops over the groups."""
    if offs is not None and not (capability()[0] in (9, 10) and self.dtype == torch.bfloat16):
        note_sync("grouped_mm without a kernel")
    result = aten._grouped_mm(self, mat2, offs, bias, out_dtype)
    if self.ndim == 2 and mat2.ndim == 3:
        result[int(offs[-1]) :] = torch.nan  # rows of no group are never written
    return result


@stands_in_for(aten.mm.dtype, aten.bmm.dtype)
def _wider_product(self, mat2, out_dtype):
    return self.to(out_dtype) @ mat2.to(out_dtype)


@stands_in_for(aten.addmm.dtype)
def _wider_added_product(self, mat1, mat2, out_dtype, beta, alpha):
    return beta * self.to(out_dtype) + alpha * _wider_product(mat1, mat2, out_dtype)


@stands_in_for(aten.histc.default)
def _histogram(self, bins, min, max):
    if min == max:
        note_sync("histc without a range")
    return self.double().histc(bins, min, max).to(self.dtype)


def _softmax(operator, x, dim, half_to_float):
    return operator(x.float() if half_to_float else x, dim, False)


def _softmax_backward(operator, d_out, out, dim, dtype):
    return operator(d_out, out, dim, out.dtype).to(dtype)


STAND_INS |= {
    **{it: partial(_softmax, it) for it in (aten._softmax, aten._log_softmax)},
    **{
        it: partial(_softmax_backward, it)
        for it in (aten._softmax_backward_data, aten._log_softmax_backward_data)
    },
    aten._fused_rms_norm_backward: torch._decomp.decompositions._fused_rms_norm_backward,
    aten.record_stream: lambda tensor, stream: None,
}
