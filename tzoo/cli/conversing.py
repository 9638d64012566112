"""A conversation with a chat model, in a terminal or through a pipe."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tzoo.core.errors import TzooError

if TYPE_CHECKING:
    from tzoo.data.messages import Message
    from tzoo.decoding.texts import Encoded
    from tzoo.models.base import Model

_HELP = "Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D or /exit ends it."


def converse(
    model: "Model", system: str | None, special_tokens: bool, options: dict[str, Any]
) -> bool:
    """Answers each line of the standard input as the next turn. False if there is no line."""
    from tzoo.decoding.options import Generation

    if Generation.over(model.generation, options).num_return_sequences > 1:
        raise TzooError("num_return_sequences: a conversation goes on from one answer. Remove it.")
    history: list[Message] = []
    interactive = heard = sys.stdin.isatty()
    for line in _typed() if interactive else sys.stdin:
        heard = True
        if (line := line.strip()) == "/exit":
            break
        if line == "/clear":
            history = []
        elif line:
            try:
                asked = [*history, {"role": "user", "content": line}]
                history = _answered(model, asked, system, special_tokens, options)
            except TzooError as error:
                if not interactive:
                    raise
                _note(error)  # one bad line must not cost the conversation
    return heard


def _typed() -> Iterator[str]:
    with suppress(ImportError):  # Windows has none, and its console edits lines itself
        import_module("readline")
    print(_HELP, file=sys.stderr)
    while True:
        try:
            yield input("> ")
        except (EOFError, KeyboardInterrupt):
            print()
            return


def _answered(
    model: "Model",
    messages: "list[Message]",
    system: str | None,
    special_tokens: bool,
    options: dict[str, Any],
) -> "list[Message]":
    """Prints the answer as it comes, and returns the conversation with it."""
    from tzoo.decoding.options import Generation
    from tzoo.decoding.texts import streamed_completion
    from tzoo.decoding.truncation import losses

    messages, prompt = _latest_that_fit(model, messages, system, options)
    answer = ""
    try:
        with closing(streamed_completion(model, prompt, special_tokens, **options)) as pieces:
            while True:
                answer += (piece := next(pieces))
                print(piece, end="", flush=True)
    except StopIteration as end:
        print(flush=True)
        for note in losses(
            model, {0: end.value}, Generation.over(model.generation, options), options
        ):
            _note(note)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        print(flush=True)
    return [*messages, {"role": "assistant", "content": answer}]


def _latest_that_fit(
    model: "Model", messages: "list[Message]", system: str | None, options: dict[str, Any]
) -> "tuple[list[Message], Encoded]":
    """Drops the oldest exchanges whole, so that the system prompt and the template stay intact."""
    from tzoo.decoding import texts, turns
    from tzoo.decoding.options import Generation

    settings = Generation.over(model.generation, options)
    # Rotary positions have no hard limit, but a checkpoint writes nonsense past its `max_length`.
    limit = (
        settings.context or model.options.length_limit or getattr(model.options, "max_length", None)
    )
    room = limit and limit - (settings.max_new_tokens or min(turns.usual_length(model), limit // 2))
    for first in range(0, len(messages), 2):
        (prompt,) = texts.encode(model, [messages[first:]], chat=True, system=system)
        if room is None or len(prompt.ids) <= room:
            break
    if first:
        _note(f"the model reads {limit:,} tokens, so it forgets the oldest {first} messages.")
    return messages[first:], prompt


def _note(text: object) -> None:
    print(f"tzoo: {text}", file=sys.stderr)
