"""A request to generate, resolved for one model: where its rows start, and when they end."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.decoding.grammar import Grammar
from tzoo.decoding.options import Generation, as_list
from tzoo.models.base import Model
from tzoo.models.text import require_ids
from tzoo.ops.hardware import has_float64
from tzoo.ops.host import on_host, upload
from tzoo.ops.tokens import Tokens

PADDING = -1
DEFAULT_NEW_TOKENS = 20


@dataclass(frozen=True)
class Prompts:
    given: Tensor
    """The columns before the new tokens: a decoder's input as it came, or the start token."""
    ids: Tensor
    """The real tokens of `given`, with `PADDING` on their left."""
    source: tuple[Tensor, Tensor] | None
    """A seq2seq model's input and its mask."""
    contents: list[list[int]]
    """The real tokens of each input row."""
    sizes: list[int]
    """How many real tokens each row of `ids` has."""
    minimums: list[int]
    """How many tokens each row writes before it may end."""
    limits: list[int]
    """How many tokens each row may write."""
    ends: tuple[int, ...]
    pad: int
    grammar: Grammar | None
    drawn: Counter[tuple[int, ...]] = field(default_factory=Counter)
    """How often each prompt has been sampled. The batches of one request share this counter."""

    @classmethod
    def of(
        cls,
        model: Model,
        ids: Tensor,
        mask: Tensor | None,
        options: Generation,
        format: int = 2,
        new_tokens: int = DEFAULT_NEW_TOKENS,
    ) -> "Prompts":
        """Runs of `format` 1 took the default length of an answer from its source alone.

        `new_tokens` is a decoder's limit if the options give none.
        """
        require_generator(model)
        require_ids(ids)
        if not (mask is None or isinstance(mask, Tensor)):
            raise TzooError(
                f"attention_mask must be a tensor, not a {type(mask).__name__}. "
                "Make one with torch.tensor."
            )
        device = next(model.parameters()).device
        device = ids.device if device.type == "meta" else device  # an outline is only checked
        ids, mask = on_host(ids).long(), None if mask is None else on_host(mask)
        real = Tokens.of(ids, mask).real[:, 0].expand_as(ids)
        contents = [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]
        for number, row in enumerate(contents):
            if not row or min(row) < 0:
                fault = "holds a negative id" if row else "is all padding"
                raise TzooError(f"row {number} of input_ids {fault}. Give it real tokens.")
        ends = _ends(model, options)
        pad = next(i for i in (options.pad_token_id, model.special.pad, *ends, 0) if i is not None)
        grammar = Grammar.of(model, options, ends, has_source(model))
        if has_source(model):
            given = aligned = ids.new_full((len(ids), 1), _start(model, options))
            source, sizes = (upload(ids, device), upload(real.contiguous(), device)), [1] * len(ids)
            usual = _usual_length(model) if format > 1 else 0
            defaults = [max(2 * len(row) + DEFAULT_NEW_TOKENS, usual) for row in contents]
        elif options.decoder_start_token_id is not None:
            raise TzooError("decoder_start_token_id: only a seq2seq model has one. Drop it.")
        else:
            given, source, sizes = ids, None, [len(row) for row in contents]
            aligned = ids.masked_fill(~real, PADDING).gather(1, real.byte().argsort(stable=True))
            aligned, defaults = aligned[:, -max(sizes) :], [new_tokens] * len(ids)
        minimums = [_minimum(options, size) for size in sizes]
        limits = [_limit(model, options, *each) for each in zip(sizes, defaults, strict=True)]
        given, aligned = upload(given, device), upload(aligned, device)
        return cls(given, aligned, source, contents, sizes, minimums, limits, ends, pad, grammar)

    def tensor(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        """`values` on the model's device. Unlike `torch.tensor`, it does not wait for a GPU."""
        return upload(torch.as_tensor(values, dtype=dtype, device="cpu"), self.ids.device)

    @property
    def widest(self) -> torch.dtype:
        return torch.float64 if has_float64(self.ids.device) else torch.float32


def has_source(model: Model) -> bool:
    """Whether the model answers its input from a stack of its own, instead of continuing it."""
    return model.options.interface == "seq2seq"


def position_limit(model: Model) -> int | None:
    """The most tokens that the stack which writes can read."""
    return model.options.length_limit if model.options.stacks[-1].bounded else None


def vocabulary_size(model: Model) -> int:
    """How many tokens it can write."""
    table = model.output_table()
    assert table is not None
    return len(table)


def require_generator(model: Model) -> None:
    options = model.options
    if not (options.causal and model.predicts == "tokens"):
        raise TzooError(
            f"a '{options.entry().name}' model with the head '{options.head.entry().name}' writes "
            "no text; that takes a decoder or seq2seq with the head 'lm'. Use `tzoo predict`."
        )


def _ends(model: Model, options: Generation) -> tuple[int, ...]:
    size = vocabulary_size(model)
    for key, ids in options.named_ids().items():
        if max(ids, default=0) >= size:
            raise TzooError(f"{key}: {max(ids)} is outside the vocabulary of {size}.")
    given = model.special.end if options.eos_token_id is None else options.eos_token_id
    return tuple(end for end in as_list(given) if end < size)


def _start(model: Model, options: Generation) -> int:
    for start in (options.decoder_start_token_id, model.special.start):
        if start is not None:
            return start
    raise TzooError("this model names no start token for its decoder. Give decoder_start_token_id.")


def _usual_length(model: Model) -> int:
    """Room for the longest target of the model's training, or 0 if that is unknown."""
    if model.longest_target:
        return 2 * model.longest_target
    stated = model.tokenizer and model.tokenizer.config.model_max_length
    return model.trained_length or stated or 0


def _minimum(options: Generation, size: int) -> int:
    return options.min_new_tokens or max((options.min_length or 0) - size, 0)


def _limit(model: Model, options: Generation, size: int, default: int) -> int:
    """The new tokens allowed after a prompt of `size`."""
    asked = options.max_length - size if options.max_length else options.max_new_tokens
    least = max(options.min_new_tokens or 0, 1)
    if asked is not None and asked < least:
        raise TzooError(
            f"max_length: {options.max_length} leaves too little room after a prompt of {size} "
            "tokens. Raise it, or give max_new_tokens."
        )
    wanted = asked or max(default, _minimum(options, size))
    most = position_limit(model)
    if most is None or (options.context and options.context <= most):
        return wanted
    room = most - size + 1  # the last token is written, but never read
    # A limit from the checkpoint is lowered to fit the positions. One from the user is not.
    key = "max_length" if options.max_length else "max_new_tokens"
    binding = asked if getattr(options, key) != model.generation.get(key) else None
    if room < (binding or least):
        raise TzooError(
            f"a prompt of {size} tokens and {wanted} new ones pass this model's max_length of "
            f"{most}. Ask for fewer, or set context={most} to let it forget the oldest."
        )
    return min(wanted, room)
