"""From a span head's logits to answers, as the pipeline of `transformers` 4 finds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tzoo.blocks.context import AuxLoss
from tzoo.core.errors import TzooError
from tzoo.data.base import Batch
from tzoo.data.passages import WINDOW, Reader, Window
from tzoo.models.base import Model
from tzoo.ops.host import on_host, upload
from tzoo.tasks.by_length import by_length
from tzoo.tasks.input_texts import strings
from tzoo.tasks.supervised import head_outputs

MAX_ANSWER_LENGTH = 15
_SPANS_OF_A_WINDOW = 12


@dataclass
class Answer:
    answer: str
    score: float
    """The start's probability times the end's, summed over all spans with this text."""
    start: int
    end: int


class Answers(NamedTuple):
    ranked: list[Answer]
    """The best first. An empty one says that the passage holds no answer."""
    no_answer_score: float


def span_logits(model: Model, batch: Batch, aux_losses: list[AuxLoss] | None = None) -> Tensor:
    """(windows, places, start and end), with minus infinity where no answer can lie."""
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "token_type_ids")}
    candidates = batch["candidates"]
    if any(getattr(mixer, "global_projections", False) for mixer in model.options.attention):
        # Longformer's checkpoints read the question globally, up to the first separator.
        assert model.tokenizer
        ids = on_host(inputs["input_ids"])
        asked = (ids == model.tokenizer.sep_id).cumsum(1) == 0
        inputs["global_attention_mask"] = upload(asked, candidates.device)
    return head_outputs(model, inputs, aux_losses).masked_fill(~candidates[..., None], -torch.inf)


def best_answers(
    model: Model, reader: Reader, windows: Sequence[Window], logits: Sequence[Tensor], top_k: int
) -> Answers:
    """`logits` holds each window's row of `span_logits`."""
    longest = model.answering.get("max_answer_length", MAX_ANSWER_LENGTH)
    found: dict[str, Answer] = {}
    no_answer = 1.0
    for window, own in zip(windows, logits, strict=True):
        shares, passage, tokens = own.softmax(0), window.passage, window.tokens
        # One window that holds an answer is enough.
        no_answer = min(no_answer, float(shares[0].prod()))
        held = shares[reader.opening(window) :][: len(tokens)]
        for first, last, score in _best_spans(held, longest, max(top_k, _SPANS_OF_A_WINDOW)):
            start, end = (
                passage.word(tokens[first], tokens)[0],
                passage.word(tokens[last], tokens)[1],
            )
            if text := (spaced := passage.text[start:end]).strip():
                start += spaced.index(text)
                answer = found.setdefault(text.lower(), Answer(text, 0, start, start + len(text)))
                answer.score += score
    ranked = [*found.values()]
    if model.answering.get("unanswerable") or not ranked:
        ranked.append(Answer("", no_answer, 0, 0))
    return Answers(sorted(ranked, key=lambda answer: -answer.score)[:top_k], no_answer)


def _best_spans(shares: Tensor, longest: int, count: int) -> list[tuple[int, int, float]]:
    """The first token, last token and probability of the likeliest spans of (tokens, 2)."""
    if not (longest := min(longest, len(shares))):
        return []
    ends = F.pad(shares[:, 1], (0, longest - 1)).unfold(0, longest, 1)  # (first, last - first)
    scores = (shares[:, :1] * ends).flatten()
    best, places = (each.tolist() for each in scores.topk(min(count, len(scores))))
    spans = (divmod(place, longest) for place in places)
    return [(a, a + more, p) for (a, more), p in zip(spans, best, strict=True) if p > 0]


def answer_questions(
    model: Model, inputs: list[Any], top_k: int, batch_size: int
) -> list[dict[str, Any]]:
    """For each question with its passage: the answer, its score and its characters."""
    assert model.tokenizer
    length = min(model.trained_length or WINDOW, model.reading_length)
    reader = Reader(model.tokenizer, length, model.answering.get("overlap"))
    read = [reader.windows(*_asked(each, number)) for number, each in enumerate(inputs, 1)]
    windows = [window for own, _ in read for window in own]
    device, logits = next(model.parameters()).device, dict[int, Tensor]()
    for rows in by_length([*map(reader.size, windows)], batch_size, device):
        batch = reader.batch([windows[row] for row in rows])
        found = span_logits(model, {key: upload(it, device) for key, it in batch.items()})
        logits |= zip(rows, found.cpu(), strict=True)
    pending, results = (logits[row] for row in range(len(windows))), []
    for own, cut in read:
        ranked, no_answer = best_answers(model, reader, own, [next(pending) for _ in own], top_k)
        more = {"no_answer_score": no_answer, "answers": [*map(vars, ranked)], "truncated": cut}
        results.append(vars(ranked[0]) | more)
    return results


def _asked(given: Any, number: int) -> list[str]:
    if isinstance(given, dict) and {"question", "context"} <= given.keys():
        given = given["question"], given["context"]
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise TzooError(
            f"input {number}: this model reads a question and its passage. Give them as a pair, "
            "or as the columns question and context."
        )
    question, passage = strings(given, number)
    return [question.strip(), passage]
