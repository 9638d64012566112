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
    prompts = Prompts.of(model, input_ids, attention_mask, settings, format)
    detokenizer, results = Detokenizer(tokenizer, prompts, special_tokens=False), []
    for row, new in enumerate(write(model, prompts, settings, None)):
        result = Completion.of(detokenizer.text(row, new), prompts, row, new, settings)
        results.append(result if format > 1 else replace(result, text=tokenizer.decode(new)))
    return results


def _over(model: Model, options: Generation) -> Generation:
    return Generation.over(model.generation, options.dump() | {"do_sample": False})
