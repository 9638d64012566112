"""From texts to the texts that a model writes for them."""

from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tzoo.core.errors import TzooError
from tzoo.data.inputs import is_table, read_inputs
from tzoo.data.layout import prefixed_once
from tzoo.data.messages import Message
from tzoo.data.sentences import model_inputs
from tzoo.data.tokenizer import Tokenizer
from tzoo.decoding import sampling, turns
from tzoo.decoding.detokenizing import Detokenizer
from tzoo.decoding.generate import Decoding, write
from tzoo.decoding.options import Generation
from tzoo.decoding.prompts import DEFAULT_NEW_TOKENS, Prompts, has_source, require_generator
from tzoo.decoding.scores import Processor
from tzoo.decoding.truncation import Completion, losses, warn
from tzoo.models.base import Model


@dataclass(frozen=True)
class Encoded:
    """A prompt with the ids that the model reads for it. It stands wherever a text may."""

    text: str
    ids: list[int]
    is_chat: bool = False
    """The ids are a conversation in the model's template, up to the start of its next answer."""


Prompt = str | Sequence[Message]
"""A text, or the messages of a conversation so far."""


def complete(
    model: Model,
    texts: Sequence[Prompt],
    batch_size: int = 32,
    special_tokens: bool = False,
    logits_processor: Sequence[Processor] | None = None,
    chat: bool | None = None,
    system: str | None = None,
    **options: Any,
) -> list[str]:
    """What follows each prompt, or answers each source; a text's results are neighbours.

    A model with a chat template answers each text as a user's message, after any `system`
    prompt, unless `chat` is False. A DataFrame's rows are read as in training.
    With `special_tokens`, results show them, and any tokenizer reads them in text. It warns of
    results that were cut off, and of prompts that were not read whole.
    """
    results = completions(
        model, texts, batch_size, special_tokens, logits_processor, chat, system, **options
    )
    settings = Generation.over(model.generation, options)
    warn(losses(model, dict(enumerate(results)), settings, options))
    return [result.text for result in results]


def stream(
    model: Model,
    text: Prompt,
    special_tokens: bool = False,
    chat: bool | None = None,
    system: str | None = None,
    **options: Any,
) -> Iterator[str]:
    """One result of `complete` in pieces of whole characters, each as soon as it is certain."""
    result = yield from streamed_completion(model, text, special_tokens, chat, system, **options)
    warn(losses(model, {0: result}, Generation.over(model.generation, options), options))


def completions(
    model: Model,
    texts: Sequence[Prompt | Encoded],
    batch_size: int = 32,
    special_tokens: bool = False,
    logits_processor: Sequence[Processor] | None = None,
    chat: bool | None = None,
    system: str | None = None,
    **options: Any,
) -> list[Completion]:
    """Like `complete`, but each result says what it lacks, and nothing warns."""
    if isinstance(texts, str) or batch_size < 1:
        raise TzooError("give a list of texts, and a batch_size of at least 1.")
    layouts = model.layouts
    texts = read_inputs(texts, layouts).inputs if is_table(texts, layouts) else list(texts)
    settings = Generation.over(model.generation, options)
    reader, writer = _tokenizers(model, special_tokens)
    encoded, copies = (
        [_encode(model, reader, it, chat, system) for it in texts],
        settings.num_return_sequences,
    )
    chats = any(each.is_chat for each in encoded)
    settings = turns.stopping(model, settings, options) if chats else settings
    results: dict[int, Completion] = {}
    drawn: Counter[tuple[int, ...]] = Counter()
    if settings.samples:  # one seed for all batches
        settings = settings.model_copy(update={"seed": sampling.settled_seed(settings.seed)})
    batch_size = 1 if settings.speculation else batch_size
    # Longest first: batches hold little padding, and a text that is too long fails at once.
    order = sorted(range(len(texts)), key=lambda index: -len(encoded[index].ids))
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        prompts = replace(_prompts(model, [encoded[i] for i in batch], settings), drawn=drawn)
        detokenizer = _detokenizer(writer, prompts, special_tokens, chats)
        for place, new in enumerate(write(model, prompts, settings, logits_processor)):
            row, copy = divmod(place, copies)
            result = Completion.of(detokenizer.text(row, new), prompts, row, new, settings)
            if reader.unknown_id in prompts.contents[row]:
                result = replace(result, unknown=reader.unknown_in(encoded[batch[row]].text))
            results[batch[row] * copies + copy] = result
    return [results[place] for place in range(len(results))]


def streamed_completion(
    model: Model,
    text: Prompt | Encoded,
    special_tokens: bool = False,
    chat: bool | None = None,
    system: str | None = None,
    **options: Any,
) -> Generator[str, None, Completion]:
    """Like `stream`, but it returns the whole result, and nothing warns."""
    settings = Generation.over(model.generation, options)
    if settings.num_return_sequences > 1:
        raise TzooError("num_return_sequences: a stream holds one result. Use `complete`.")
    reader, writer = _tokenizers(model, special_tokens)
    encoded = _encode(model, reader, text, chat, system)
    if settings.beams > 1:  # no token is certain until the search ends
        (result,) = completions(model, [encoded], special_tokens=special_tokens, **options)
        yield result.text
        return result
    settings = turns.stopping(model, settings, options) if encoded.is_chat else settings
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

    detokenizer = _detokenizer(writer, prompts, special_tokens, encoded.is_chat)
    yield from detokenizer.pieces(tokens())
    result = Completion.of(detokenizer.text(0, new), prompts, 0, new, settings)
    return replace(result, unknown=reader.unknown_in(encoded.text))


def encode(
    model: Model,
    texts: Sequence[Prompt],
    special_tokens: bool = False,
    chat: bool | None = None,
    system: str | None = None,
) -> list[Encoded]:
    """For a caller that chooses its options by the prompts' lengths."""
    reader, _ = _tokenizers(model, special_tokens)
    return [_encode(model, reader, text, chat, system) for text in texts]


def _tokenizers(model: Model, special_tokens: bool) -> tuple[Tokenizer, Tokenizer]:
    """The one that reads prompts, and the one that writes results."""
    require_generator(model)
    if model.tokenizer is None:
        raise TzooError("this model has no tokenizer. Give token ids to tzoo.generate instead.")
    reader = model.tokenizer.reading_special() if special_tokens else model.tokenizer
    return reader, model.target_tokenizer or model.tokenizer


def _encode(
    model: Model,
    tokenizer: Tokenizer,
    text: Prompt | Encoded,
    chat: bool | None,
    system: str | None,
) -> Encoded:
    if isinstance(text, Encoded):
        return text
    if isinstance(text, Mapping):
        raise TzooError("a prompt is a text or a list of messages. Put this message in a list.")
    is_list = isinstance(text, list | tuple) and all(isinstance(it, Mapping) for it in text)
    if not (is_list or (isinstance(text, str) and text == text.encode(errors="replace").decode())):
        raise TzooError(f"the prompt {text!r:.60} is not valid text. Give it as UTF-8.")
    if template := turns.template_for(model, chat, is_list or system is not None):
        messages = turns.messages_of(text, system)
        said = " ".join(message["content"] for message in messages)
        return Encoded(said, template.prompt_ids(messages), is_chat=True)
    assert isinstance(text, str)
    # A checkpoint's config can name a text that its pipeline puts before every prompt.
    prefix = model.origin.extras.get("prefix", "") if model.origin and not has_source(model) else ""
    if ids := tokenizer.encode(prefixed_once(model.prefix, prefix + text)):
        return Encoded(text, ids)
    if has_source(model) or model.special.start is None:
        raise TzooError(f"the prompt {text!r} has no tokens. Give the model some text.")
    return Encoded(text, [model.special.start])


def _prompts(model: Model, encoded: list[Encoded], options: Generation) -> Prompts:
    inputs = model_inputs([it.ids for it in encoded], 0)
    usual = turns.usual_length(model) if any(it.is_chat for it in encoded) else DEFAULT_NEW_TOKENS
    return Prompts.of(
        model, inputs["input_ids"], inputs["attention_mask"], options, new_tokens=usual
    )


def _detokenizer(
    writer: Tokenizer, prompts: Prompts, special_tokens: bool, chat: bool
) -> Detokenizer:
    """An answer in a chat is a text of its own, so no space joins it to the prompt."""
    alone = replace(prompts, contents=[[] for _ in prompts.contents])
    return Detokenizer(writer, alone if chat and not prompts.grammar else prompts, special_tokens)
