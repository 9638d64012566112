"""Logit processors: penalties, banned tokens and length rules."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from tzoo.core.errors import TzooError
from tzoo.decoding.logit_filters import filter_logits
from tzoo.decoding.options import Generation
from tzoo.decoding.prompts import PADDING, Prompts
from tzoo.decoding.rows import Rows

Processor = Callable[[Tensor, Tensor], Tensor]
"""`(input_ids, scores) -> scores`, as `transformers` calls its logits processors."""
_Biases = tuple[Tensor, Tensor]
"""Runs of ids of one length, and the bias of each."""


class Rules:
    """One request's rules, in the order of `transformers`. None of its own waits for the device."""

    def __init__(
        self, prompts: Prompts, options: Generation, processors: Sequence[Processor]
    ) -> None:
        self.prompts, self.options, self.processors = prompts, options, processors
        self.read_on_host = bool(processors or prompts.grammar)
        """Code on the host follows each row, and must not be shown tokens after its end."""
        tensor, ends = (
            prompts.tensor,
            {(end,) for end in prompts.ends},
        )  # a text must be able to end
        self.biases = _by_size(prompts, dict(options.sequence_bias or ()))
        bad_words = dict.fromkeys(set(options.bad_words_ids or ()) - ends, -torch.inf)
        self.bad_words = _by_size(prompts, bad_words)
        self.ids = {key: tensor(ids) for key, ids in options.named_ids().items() if ids}
        """The ids that each option names."""
        self.ends, self.sizes = tensor(prompts.ends), tensor(prompts.sizes)
        self.minimums, self.limits = tensor(prompts.minimums), tensor(prompts.limits)

    def __call__(self, scores: Tensor, rows: Rows) -> Tensor:
        """`scores`, which may be overwritten, after each rule."""
        options, grammar = self.options, self.prompts.grammar
        _add_biases(scores, rows.ids, self.biases)
        if options.encoder_repetition_penalty not in (None, 1):
            penalty = 1 / (options.encoder_repetition_penalty or 1)
            _penalize(scores, self.inputs[rows.prompt_index], penalty)
        if options.repetition_penalty not in (None, 1):
            _penalize(scores, rows.ids, options.repetition_penalty or 1)
        if size := options.no_repeat_ngram_size:
            _bar_ngrams(scores, rows.ids, rows.ids, size)
        if size := options.encoder_no_repeat_ngram_size:
            _bar_ngrams(scores, rows.ids, self.inputs[rows.prompt_index], size)
        _add_biases(scores, rows.ids, self.bad_words)
        self._apply_length_rules(scores, rows)
        if options.suppress_tokens:
            scores.index_fill_(1, self.ids["suppress_tokens"], -torch.inf)
        if self.processors:
            scores = _processed(scores, rows, self.processors)
        if grammar:  # after the user's processors, which could lift its bars
            scores = grammar.restrict(scores, rows.matchers)
        if not options.samples:
            return scores
        # A sampled beam needs a token that does not end it.
        fewest = 1 if options.beams == 1 else 1 + max(len(self.ends), 1)
        return filter_logits(scores / (options.temperature or 1), options, fewest)

    @cached_property
    def inputs(self) -> Tensor:
        """Each source, or a decoder's prompt, with `PADDING` on the left."""
        contents = self.prompts.contents
        width = max(map(len, contents))
        return self.prompts.tensor([[PADDING] * (width - len(row)) + row for row in contents])

    def _apply_length_rules(self, scores: Tensor, rows: Rows) -> None:
        """The rules that depend on how far a row has got. Its padding counts in none of them."""
        prompts, options, written, ends = self.prompts, self.options, rows.written, self.ends

        def fill(by_prompt: Tensor, tokens: Tensor, value: float) -> None:
            chosen = by_prompt[rows.prompt_index, None]
            scores.index_copy_(1, tokens, scores[:, tokens].masked_fill_(chosen, value))

        def force(by_prompt: Tensor, tokens: Tensor) -> None:
            scores.masked_fill_(by_prompt[rows.prompt_index, None], -torch.inf)
            fill(by_prompt, tokens, 0)

        if prompts.ends and written < max(prompts.minimums):
            fill(self.minimums > written, ends, -torch.inf)
        forces_first = "forced_bos_token_id" in self.ids
        if forces_first and not written:
            force(self.sizes == 1, self.ids["forced_bos_token_id"])
        if "forced_eos_token_id" in self.ids and written + 1 in prompts.limits:
            force(self.limits == written + 1, self.ids["forced_eos_token_id"])
        if (decay := options.exponential_decay_length_penalty) and written > decay[0]:
            growth = torch.tensor(decay[1], device="cpu") ** (written - decay[0]) - 1
            own = scores[:, ends]
            scores.index_copy_(1, ends, torch.where(own.isfinite(), own + own.abs() * growth, own))
        if options.begin_suppress_tokens and written <= 1:
            first = ((self.sizes == 1) & forces_first) == bool(written)
            fill(first, self.ids["begin_suppress_tokens"], -torch.inf)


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
    bars = torch.zeros_like(begun, dtype=scores.dtype).masked_fill_(begun, -torch.inf)
    scores.scatter_add_(1, grams[..., -1].clamp(min=0), bars)


def _by_size(prompts: Prompts, biases: Mapping[tuple[int, ...], float]) -> list[_Biases]:
    groups = defaultdict(list)
    for run in biases:
        groups[len(run)].append(run)
    return [
        (prompts.tensor(runs), prompts.tensor([biases[run] for run in runs], torch.float32))
        for runs in groups.values()
    ]


def _add_biases(scores: Tensor, ids: Tensor, biases: list[_Biases]) -> None:
    """Adds each run's bias to its last token, in the rows that end with the tokens before it."""
    for runs, values in biases:
        if (start := ids.shape[1] - runs.shape[1] + 1) >= 0:
            begun = (ids[:, None, start:] == runs[:, :-1]).all(-1)
            scores.index_add_(1, runs[:, -1], values.where(begun, 0))


def _processed(scores: Tensor, rows: Rows, processors: Sequence[Processor]) -> Tensor:
    """Runs the user's processors. They see finished rows too, as they may keep state by row."""
    prompts, places = rows.prompts, rows.prompts.tensor(rows.places)
    given = prompts.given.repeat_interleave(rows.copies, 0)
    ids = F.pad(given, (0, rows.written), value=prompts.pad)
    ids[places, given.shape[1] :] = rows.new_tokens
    whole = scores.new_zeros(len(ids), scores.shape[1])
    whole[places] = scores
    for processor in processors:
        shape, whole = whole.shape, processor(ids, whole)
        if not (isinstance(whole, Tensor) and whole.shape == shape):
            raise TzooError(
                f"logits_processor: {processor!r} must return scores of shape {tuple(shape)}."
            )
    return whole[places]
