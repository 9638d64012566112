"""Logit processors: penalties, banned tokens and length rules."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tzoo.core.errors import TzooError
from tzoo.decoding.logit_filters import filter_logits
from tzoo.decoding.options import Generation, as_list
from tzoo.decoding.prompts import PADDING
from tzoo.decoding.rows import Rows

Processor = Callable[[Tensor, Tensor], Tensor]
"""`(input_ids, scores) -> scores`, as `transformers` calls its logits processors."""


def adjusted(
    scores: Tensor, rows: Rows, options: Generation, processors: Sequence[Processor]
) -> Tensor:
    """`scores`, which may be overwritten, after each rule in the order of `transformers`."""
    if options.sequence_bias:
        _add_biases(scores, rows.ids, dict(options.sequence_bias))
    if options.encoder_repetition_penalty not in (None, 1):
        _penalize(scores, _inputs(rows), 1 / (options.encoder_repetition_penalty or 1))
    if options.repetition_penalty not in (None, 1):
        _penalize(scores, rows.ids, options.repetition_penalty or 1)
    if options.no_repeat_ngram_size:
        _bar_ngrams(scores, rows.ids, rows.ids, options.no_repeat_ngram_size)
    if options.encoder_no_repeat_ngram_size:
        _bar_ngrams(scores, rows.ids, _inputs(rows), options.encoder_no_repeat_ngram_size)
    if options.bad_words_ids:
        ends = {(end,) for end in rows.prompts.ends}  # a text must be able to end
        _add_biases(scores, rows.ids, dict.fromkeys(set(options.bad_words_ids) - ends, -torch.inf))
    _apply_length_rules(scores, rows, options)
    if options.suppress_tokens:
        scores[:, options.suppress_tokens] = -torch.inf
    if processors:
        scores = _processed(scores, rows, processors)
    if rows.prompts.grammar:  # after the user's processors, which could lift its bars
        scores = rows.prompts.grammar.restrict(scores, rows.matchers)
    if not options.samples:
        return scores
    # A sampled beam needs a token that does not end it.
    fewest = 1 if options.beams == 1 else 1 + max(len(rows.prompts.ends), 1)
    return filter_logits(scores / (options.temperature or 1), options, fewest)


def require_choice(best: float) -> None:
    """Raises unless `best`, the top score of a row, is finite."""
    if best != best or best == torch.inf:
        raise TzooError(
            "the next token's scores are not finite. Check the weights and the temperature, and "
            "load the model in float32 or bfloat16."
        )
    if best == -torch.inf:
        raise TzooError(
            "every token is barred. Loosen the options that bar tokens, such as "
            "no_repeat_ngram_size and min_new_tokens, the processors or the constraint."
        )


def _inputs(rows: Rows) -> Tensor:
    """Each row's source, or a decoder's prompt, with `PADDING` on the left."""
    contents = rows.prompts.contents
    width = max(map(len, contents))
    table = rows.ids.new_tensor([[PADDING] * (width - len(row)) + row for row in contents])
    return table[rows.prompts_of_rows()]


def _penalize(scores: Tensor, ids: Tensor, penalty: float) -> None:
    seen = torch.where(ids == PADDING, ids[:, -1:], ids)
    own = scores.gather(1, seen)
    scores.scatter_(1, seen, torch.where(own < 0, own * penalty, own / penalty))


def _bar_ngrams(scores: Tensor, ids: Tensor, known: Tensor, size: int) -> None:
    """Bans each token that would complete an n-gram found in the same row of `known`."""
    if size > min(known.shape[1], ids.shape[1] + 1):
        return
    grams, tail = known.unfold(1, size, 1), ids[:, None, ids.shape[1] - size + 1 :]
    begun = (grams[..., :-1] == tail).all(-1) & (grams[..., 0] != PADDING)
    rows, places = begun.nonzero(as_tuple=True)
    scores[rows, grams[rows, places, -1]] = -torch.inf


def _add_biases(scores: Tensor, ids: Tensor, biases: Mapping[tuple[int, ...], float]) -> None:
    """Adds each run's bias to its last token, in the rows that end with the tokens before it."""
    by_size = defaultdict(list)
    for run in biases:
        by_size[len(run) - 1].append(run)
    for size, runs in by_size.items():
        if size <= ids.shape[1]:
            table, values = ids.new_tensor(runs), scores.new_tensor([biases[run] for run in runs])
            begun = (ids[:, None, ids.shape[1] - size :] == table[:, :-1]).all(-1)
            scores.index_add_(1, table[:, -1], values.where(begun, 0))


def _apply_length_rules(scores: Tensor, rows: Rows, options: Generation) -> None:
    """The rules that depend on how far a row has got. Its padding counts in none of them."""
    prompts, written, ends = rows.prompts, rows.written, list(rows.prompts.ends)

    def where(values: list[int], holds: Callable[[int], bool]) -> Tensor:
        chosen = [row for row, prompt in enumerate(rows.prompts_of_rows()) if holds(values[prompt])]
        return rows.ids.new_tensor(chosen)[:, None]

    def force(chosen: Tensor, tokens: list[int]) -> None:
        scores[chosen] = -torch.inf
        scores[chosen, tokens] = 0

    if ends and written < max(prompts.minimums):
        scores[where(prompts.minimums, lambda least: written < least), ends] = -torch.inf
    forces_first = options.forced_bos_token_id is not None
    if forces_first and not written:
        force(where(prompts.sizes, lambda size: size == 1), as_list(options.forced_bos_token_id))
    if forced := as_list(options.forced_eos_token_id):
        force(where(prompts.limits, lambda limit: written == limit - 1), forced)
    if (decay := options.exponential_decay_length_penalty) and written > decay[0]:
        own, growth = scores[:, ends], scores.new_tensor(decay[1]) ** (written - decay[0]) - 1
        scores[:, ends] = torch.where(own.isfinite(), own + own.abs() * growth, own)
    if options.begin_suppress_tokens and written <= 1:
        first = where(prompts.sizes, lambda size: written == (forces_first and size == 1))
        scores[first, list(options.begin_suppress_tokens)] = -torch.inf


def _processed(scores: Tensor, rows: Rows, processors: Sequence[Processor]) -> Tensor:
    """Runs the user's processors. They see finished rows too, as they may keep state by row."""
    prompts = rows.prompts
    given = prompts.given.repeat_interleave(rows.copies, 0)
    ids = F.pad(given, (0, rows.written), value=prompts.pad)
    ids[rows.places, given.shape[1] :] = rows.ids[:, prompts.ids.shape[1] :]
    whole = scores.new_zeros(len(ids), scores.shape[1])
    whole[rows.places] = scores
    for processor in processors:
        shape, whole = whole.shape, processor(ids, whole)
        if not (isinstance(whole, Tensor) and whole.shape == shape):
            raise TzooError(
                f"logits_processor: {processor!r} must return scores of shape {tuple(shape)}."
            )
    return whole[rows.places]
