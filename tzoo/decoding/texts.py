"""From texts to the texts that a model writes for them."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tzoo.core.errors import TzooError
from tzoo.data.inputs import is_table, read_inputs
from tzoo.data.sentences import model_inputs
from tzoo.data.tokenizer import Tokenizer
from tzoo.decoding import sampling
from tzoo.decoding.detokenizing import Detokenizer
from tzoo.decoding.generate import Decoding, write
from tzoo.decoding.options import Generation
from tzoo.decoding.prompts import Prompts, has_source, require_generator
from tzoo.decoding.scores import Processor
from tzoo.decoding.truncation import Completion, losses, warn
from tzoo.models.base import Model


@dataclass(frozen=True)
class Encoded:
    """A prompt with the ids that the model reads for it. It stands wherever a text may."""

    text: str
    ids: list[int]


def complete(
    model: Model,
    texts: Sequence[str],
    batch_size: int = 32,
    special_tokens: bool = False,
    logits_processor: Sequence[Processor] | None = None,
    **options: Any,
) -> list[str]:
    """What follows each prompt, or answers each source; a text's results are neighbours.

    A DataFrame's rows are read as in training.
    With `special_tokens`, results show them, and any tokenizer reads them in text. It warns of
    results that were cut off, and of prompts that were not read whole.
    """
    results = completions(model, texts, batch_size, special_tokens, logits_processor, **options)
    settings = Generation.over(model.generation, options)
    warn(losses(model, dict(enumerate(results)), settings, options))
    return [result.text for result in results]


def stream(model: Model, text: str, special_tokens: bool = False, **options: Any) -> Iterator[str]:
    """One result of `complete` in pieces of whole characters, each as soon as it is certain."""
    result = yield from streamed_completion(model, text, special_tokens, **options)
    warn(losses(model, {0: result}, Generation.over(model.generation, options), options))


def completions(
    model: Model,
    texts: Sequence[str | Encoded],
    batch_size: int = 32,
    special_tokens: bool = False,
    logits_processor: Sequence[Processor] | None = None,
    **options: Any,
) -> list[Completion]:
    """Like `complete`, but each result says what it lacks, and nothing warns."""
    if isinstance(texts, str) or batch_size < 1:
        raise TzooError("give a list of texts, and a batch_size of at least 1.")
    layouts = model.layouts
    texts = read_inputs(texts, layouts).inputs if is_table(texts, layouts) else list(texts)
    settings = Generation.over(model.generation, options)
    reader, writer = _tokenizers(model, special_tokens)
    encoded, copies = [_encode(model, reader, it) for it in texts], settings.num_return_sequences
    results: dict[int, Completion] = {}
    drawn: Counter[tuple[int, ...]] = Counter()
    if settings.samples:  # one seed for all batches
        settings = settings.model_copy(update={"seed": sampling.settled_seed(settings.seed)})
    # Longest first: batches hold little padding, and a text that is too long fails at once.
    order = sorted(range(len(texts)), key=lambda index: -len(encoded[index].ids))
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        prompts = replace(_prompts(model, [encoded[i] for i in batch], settings), drawn=drawn)
        detokenizer = Detokenizer(writer, prompts, special_tokens)
        for place, new in enumerate(write(model, prompts, settings, logits_processor)):
            row, copy = divmod(place, copies)
            result = Completion.of(detokenizer.text(row, new), prompts, row, new, settings)
            if reader.unknown_id in prompts.contents[row]:
                result = replace(result, unknown=reader.unknown_in(encoded[batch[row]].text))
            results[batch[row] * copies + copy] = result
    return [results[place] for place in range(len(results))]


def streamed_completion(
    model: Model, text: str | Encoded, special_tokens: bool = False, **options: Any
) -> Generator[str, None, Completion]:
    """Like `stream`, but it returns the whole result, and nothing warns."""
    settings = Generation.over(model.generation, options)
    if settings.num_return_sequences > 1:
        raise TzooError("num_return_sequences: a stream holds one result. Use `complete`.")
    if settings.beams > 1:  # no token is certain until the search ends
        (result,) = completions(model, [text], special_tokens=special_tokens, **options)
        yield result.text
        return result
    reader, writer = _tokenizers(model, special_tokens)
    encoded = _encode(model, reader, text)
    prompts = _prompts(model, [encoded], settings)
    decoding, steps, new = Decoding(model), sampling.steps(model, prompts, settings), []

    def tokens() -> Iterator[int]:
        while True:
            with decoding.running():  # left before each yield, or the caller would run inside it
                step = next(steps, None)
            if step is None:
                return
            new.append(step[0])
            yield step[0]

    detokenizer = Detokenizer(writer, prompts, special_tokens)
    yield from detokenizer.pieces(tokens())
    result = Completion.of(detokenizer.text(0, new), prompts, 0, new, settings)
    return replace(result, unknown=reader.unknown_in(encoded.text))


def encode(model: Model, texts: Sequence[str], special_tokens: bool = False) -> list[Encoded]:
    """For a caller that chooses its options by the prompts' lengths."""
    reader, _ = _tokenizers(model, special_tokens)
    return [_encode(model, reader, text) for text in texts]


def _tokenizers(model: Model, special_tokens: bool) -> tuple[Tokenizer, Tokenizer]:
    """The one that reads prompts, and the one that writes results."""
    require_generator(model)
    if model.tokenizer is None:
        raise TzooError("this model has no tokenizer. Give token ids to tzoo.generate instead.")
    reader = model.tokenizer.reading_special() if special_tokens else model.tokenizer
    return reader, model.target_tokenizer or model.tokenizer


def _encode(model: Model, tokenizer: Tokenizer, text: str | Encoded) -> Encoded:
    if isinstance(text, Encoded):
        return text
    if not isinstance(text, str) or text != text.encode(errors="replace").decode():
        raise TzooError(f"the prompt {text!r:.60} is not valid text. Give it as UTF-8.")
    # A checkpoint's config can name a text that its pipeline puts before every prompt.
    prefix = model.origin.extras.get("prefix", "") if model.origin and not has_source(model) else ""
    if ids := tokenizer.encode(prefix + text):
        return Encoded(text, ids)
    if has_source(model) or model.special.start is None:
        raise TzooError(f"the prompt {text!r} has no tokens. Give the model some text.")
    return Encoded(text, [model.special.start])


def _prompts(model: Model, encoded: list[Encoded], options: Generation) -> Prompts:
    inputs = model_inputs([it.ids for it in encoded], 0)
    return Prompts.of(model, inputs["input_ids"], inputs["attention_mask"], options)
