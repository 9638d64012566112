"""One vector for each text, as sentence-transformers makes it."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tzoo.data.sentences import model_inputs
from tzoo.data.tokenizer import Tokenizer
from tzoo.hub.sentence_modules import pooling_of
from tzoo.models.base import Model
from tzoo.ops.host import upload
from tzoo.tasks.by_length import by_length
from tzoo.tasks.input_texts import encode_all, strings
from tzoo.tasks.supervised import head_outputs


def embedded_length(model: Model) -> int:
    """The tokens of a text that its vector is made of. A checkpoint's own limit comes first."""
    assert model.tokenizer
    usual = min(model.tokenizer.config.model_max_length or 2**20, model.reading_length)
    stated = pooling_of(model, model.options.causal).length or usual
    return min(stated, model.options.length_limit or stated)


def embed_texts(
    model: Model, inputs: list[Any], top_k: int, batch_size: int
) -> list[dict[str, Any]]:
    """Each text's `embedding`, an array of float32, and whether the text was `truncated`."""
    tokenizer, options = model.tokenizer, model.options
    assert tokenizer
    pooling = pooling_of(model, options.causal)
    limit = embedded_length(model)
    texts = [pooling.prompt + strings(it, n, (1,))[0] for n, it in enumerate(inputs, 1)]
    unique = [*dict.fromkeys(texts)]
    encoded = encode_all(
        model, [[_lowered(it, tokenizer) if pooling.lower else it] for it in unique], limit
    )
    distinct = dict(zip(unique, encoded, strict=True))
    device, vectors = next(model.parameters()).device, dict[str, Any]()
    for places in by_length([len(each.ids) for each in encoded], batch_size, device):
        chosen = [unique[place] for place in places]
        # A tokenizer without special tokens gives an empty text no token.
        rows = [distinct[text].ids or [model.special.start or 0] for text in chosen]
        batch = model_inputs(rows, tokenizer.pad_id or 0)
        batch = {key: upload(value, device) for key, value in batch.items()}
        states, real = head_outputs(model, batch), batch["attention_mask"]
        pooled = torch.cat([_pool(mode, states, real) for mode in pooling.modes], -1)
        pooled = F.normalize(pooled, dim=-1) if pooling.normalize else pooled
        vectors |= zip(chosen, pooled[:, : pooling.dimensions].float().cpu().numpy(), strict=True)
    return [{"embedding": vectors[it].copy(), "truncated": distinct[it].truncated} for it in texts]


def _lowered(text: str, tokenizer: Tokenizer) -> str:
    """Special tokens keep their case, or they would be read as text."""
    special = [*tokenizer.roles.values()]
    parts = re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]
    return "".join(part if part in special else part.lower() for part in parts)


def _pool(mode: str, states: Tensor, real: Tensor) -> Tensor:
    """From (texts, tokens, dim) to (texts, dim). Padding is on the right."""
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states.take_along_dim(real.sum(1)[:, None, None] - 1, 1)[:, 0]
    if mode == "max":
        return states.masked_fill(~real[..., None], -torch.inf).amax(1)
    weights = (real.cumsum(1) * real if mode == "weightedmean" else real).to(states.dtype)
    total = weights.sum(1, keepdim=True)
    summed = (weights[:, None] @ states)[:, 0]
    return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
