"""Deterministic generation for evaluation: one text for each source."""

from dataclasses import replace

import torch
from torch import Tensor

from tzoo.decoding.detokenizing import Detokenizer
from tzoo.decoding.generate import write
from tzoo.decoding.options import Generation
from tzoo.decoding.prompts import Prompts
from tzoo.decoding.truncation import Completion
from tzoo.models.base import Model

# Each beam has a cache and logits of its own. Past this many, a CPU only takes more memory.
_MOST_BEAMS_ON_CPU = 256


def check(model: Model, options: Generation) -> None:
    """Raises any error that `answers` would for every input. The model may be on `meta`."""
    Prompts.of(
        model, torch.zeros(1, 1, dtype=torch.long, device="cpu"), None, _over(model, options)
    )


def answers(
    model: Model,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    options: Generation,
    format: int = 2,
) -> list[Completion]:
    """Generates without sampling, with the set `options` overriding the model's defaults.

    A run of `format` 1 keeps its default length, and its texts hide the unknown token.
    """
    tokenizer, settings = model.target_tokenizer or model.tokenizer, _over(model, options)
    assert tokenizer
    size, results = len(input_ids), []
    if next(model.parameters()).is_cpu:
        size = max(max(size, _MOST_BEAMS_ON_CPU) // settings.beams, 1)
    for start in range(0, len(input_ids), size):
        rows = slice(start, start + size)
        mask = None if attention_mask is None else attention_mask[rows]
        prompts = Prompts.of(model, input_ids[rows], mask, settings, format)
        detokenizer = Detokenizer(tokenizer, prompts, special_tokens=False)
        for row, new in enumerate(write(model, prompts, settings, None)):
            result = Completion.of(detokenizer.text(row, new), prompts, row, new, settings)
            results.append(result if format > 1 else replace(result, text=tokenizer.decode(new)))
    return results


def _over(model: Model, options: Generation) -> Generation:
    return Generation.over(model.generation, options.dump() | {"do_sample": False})
