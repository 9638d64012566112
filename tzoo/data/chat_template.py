"""A tokenizer's chat template: from messages to their text and ids, and where the answers lie."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.data.messages import Message, is_answer
from tzoo.data.template_sandbox import compiled
from tzoo.data.tokenizer import ROLE_KEYS, Tokenizer

PLAIN = (
    "{% for message in messages %}"
    "{% if message.tool_calls or tools %}{{ raise_exception('it has no form for tools') }}"
    "{% endif %}"
    "{{ message.role | capitalize }}:{{ '\\n' + message.content }}"
    "{{ eos_token + '\\n' if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
"""For a model that has no template. It needs no new token, so LoRA alone can learn it."""

# Unicode's noncharacters, which are set aside for a program's own use.
_PLACEHOLDER, _QUOTE = "\ufdd0", "\ufdd1"
_QUOTED = re.compile(f"{_QUOTE}([^{_QUOTE}]*){_QUOTE}")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

Tools = Sequence[Any] | None
"""The JSON schemas of the functions that the assistant may call."""


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]
    """The first character and the end of each answer, which includes its end-of-turn token."""


class ChatTemplate:
    """Gives the text and the ids that `apply_chat_template` of `transformers` gives."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        extras = tokenizer.config.extras
        self.sources = _sources(extras["chat_template"])
        self.variables = {ROLE_KEYS[role]: token for role, token in tokenizer.roles.items()}
        self.variables |= {key: it for key, it in extras.items() if key.endswith("_token")}
        self._backend = tokenizer.reading_special().backend
        added = self._backend.get_added_tokens_decoder().values()
        self._added = _any_of(each.content for each in added if each.content.strip())
        self._controls = None
        if not tokenizer.reads_special or extras.get("sanitize_control_tokens"):
            self._controls = _any_of(each.content for each in added if each.special)
            self._speller = tokenizer.new_backend()
            self._speller.encode_special_tokens = True

    @classmethod
    def of(cls, tokenizer: Tokenizer | None) -> Self | None:
        if not (tokenizer and tokenizer.config.extras.get("chat_template")):
            return None
        known = _TEMPLATES.get(tokenizer)
        if not (known and known.sources == _sources(tokenizer.config.extras["chat_template"])):
            _TEMPLATES[tokenizer] = cls(tokenizer)
        return _TEMPLATES[tokenizer]

    def render(self, messages: Sequence[Message], tools: Tools = None, asks: bool = False) -> str:
        """With `asks`, the text ends where the assistant's next answer begins."""
        name = "tool_use" if tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise TzooError(
                f"the model has the chat templates {', '.join(self.sources)}, and none is named "
                "'default'. Rename one in its tokenizer's files."
            )
        try:
            return compiled(self.sources[name]).render(
                messages=[*map(self._as_given, messages)],
                tools=tools,
                documents=None,
                add_generation_prompt=asks,
                **self.variables,
            )
        except Exception as error:  # a template is a program, and fails in any way
            cause = str(error).rstrip(".") or type(error).__name__
            raise TzooError(
                f"the model's chat template fails on these messages: {cause}."
            ) from None

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        return self._tokens(self.render(messages, asks=True))[0]

    def with_answers(self, messages: Sequence[Message], tools: Tools = None) -> Rendered:
        """An answer is what the model would have to write after the prompt for that turn."""
        text = self.render(messages, tools)
        # No prompt comes before a greeting that opens the conversation.
        turns = [turn for turn, message in enumerate(messages) if turn and is_answer(message)]
        starts = [self._start(text, messages, turn, tools) for turn in turns]
        answers = []
        for turn, start, limit in zip(turns, starts, [*starts[1:], len(text)], strict=False):
            end = self._end(text[:limit], start, messages[: turn + 1], tools)
            if end == len(text.rstrip()) and not self._closes(text[start:end], messages[turn]):
                # As in GLM's template, where the next turn's first token ends an answer.
                text = text[:end] + self.end_tokens[0]
                end = len(text)
            if not (
                _any_of(self.end_tokens).sub("", text[start:end]).strip()
                or self._spelt(messages[turn])
            ):
                raise _left_out(
                    turn
                )  # most often a tool call, which the model would learn as silence
            answers.append((start, end))
        return Rendered(text, answers)

    def encode(self, chats: Sequence[Rendered]) -> Iterable[tuple[list[int], np.ndarray]]:
        """The ids of each, and which of them belong to an answer."""
        texts = [chat.text for chat in chats]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        for chat, found in zip(chats, encodings, strict=True):
            quotes = self._controls and _QUOTE in chat.text
            ids, offsets = self._tokens(chat.text) if quotes else (found.ids, found.offsets)
            begins, ends = np.array(offsets, np.int64).reshape(-1, 2).T
            scored = np.zeros(len(ids), bool)
            for start, end in chat.answers:
                scored[ends.searchsorted(start, "right") : begins.searchsorted(end)] = True
            yield ids, scored

    @cached_property
    def end_tokens(self) -> tuple[str, ...]:
        """The tokens that end an answer: in a chat that goes on, and at the end of one."""
        question = {"role": "user", "content": "?"}
        chat = [question, {"role": "assistant", "content": _PLACEHOLDER}]
        tails = [self.render(it).partition(_PLACEHOLDER)[2] for it in ([*chat, question], chat)]
        eos = self.variables.get("eos_token")
        if eos and eos in commonprefix(tails):  # noqa: RUF071 (these are no paths)
            return (eos,)
        found = [match[0] for tail in tails if (match := self._added.search(tail))] or [eos or ""]
        if not found[0]:
            raise TzooError("the model's tokenizer has no end token, so its answers cannot end.")
        return tuple(dict.fromkeys(filter(None, found)))

    @property
    def end_ids(self) -> list[int]:
        return [it for it in map(self._backend.token_to_id, self.end_tokens) if it is not None]

    def _start(self, text: str, messages: Sequence[Message], turn: int, tools: Tools) -> int:
        if text.startswith(prompt := self.render(messages[:turn], tools, asks=True)):
            return len(prompt)
        # This template words the past anew as a chat grows, for example without its reasoning.
        # The answer then begins where another answer in its place would change the text.
        stand_in: Message = {"role": "assistant", "content": _PLACEHOLDER}
        try:
            other = self.render([*messages[:turn], stand_in, *messages[turn + 1 :]], tools)
        except TzooError:  # a tool's result needs its call
            other = self.render([*messages[:turn], stand_in], tools)
        start = len(commonprefix([text, other]))  # noqa: RUF071
        if _PLACEHOLDER not in other or start == len(text):
            raise _left_out(turn)
        return start

    def _end(self, text: str, start: int, so_far: Sequence[Message], tools: Tools) -> int:
        """After the first end-of-turn token that the last message of `so_far` does not spell."""
        ending = _any_of(self.end_tokens)
        ends = [match.end() for match in ending.finditer(text, start)]
        ends = ends[self._spelt(so_far[-1]) :][:1]
        if not ends or so_far[-1].get("tool_calls"):  # a call may end with a token of its own
            own = self.render(so_far, tools).rstrip()
            ends += [len(own)] * (text.startswith(own) and len(own) > start)
        if not ends:
            raise TzooError(
                f"the model's chat template does not show where message {len(so_far)} ends. "
                "Give each answer a conversation of its own, which it ends."
            )
        return min(ends)

    def _spelt(self, message: Message) -> int:
        return len(_any_of(self.end_tokens).findall(json.dumps(message, ensure_ascii=False)))

    def _closes(self, answer: str, message: Message) -> bool:
        if message.get("tool_calls") and any(map(answer.endswith, self._added.findall(answer))):
            return True
        return len(_any_of(self.end_tokens).findall(answer)) > self._spelt(message)

    def _as_given(self, message: Message) -> Message:
        """The message as the template gets it. Templates know reasoning under several names."""
        if (key := next((key for key in _REASONING_KEYS if key in message), None)) is not None:
            message = {"thinking": message[key], **message, "reasoning_content": message[key]}
        if self._controls:
            content = message["content"].replace(_QUOTE, "")
            return message | {"content": self._controls.sub(rf"{_QUOTE}\g<0>{_QUOTE}", content)}
        return message

    def _tokens(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids and their places. A special token between quotes is spelt out as text."""
        ids, offsets, start = [], [], 0
        for index, piece in enumerate(_QUOTED.split(text) if self._controls else [text]):
            backend = self._speller if index % 2 else self._backend
            found = backend.encode(piece, add_special_tokens=False)
            ids += found.ids
            offsets += [(start + begin, start + end) for begin, end in found.offsets]
            start += len(piece) + len(_QUOTE)
        return ids, offsets


_TEMPLATES: WeakKeyDictionary[Tokenizer, Any] = WeakKeyDictionary()


def with_template(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer, or if it has no template, a copy with the plain one."""
    if ChatTemplate.of(tokenizer):
        return tokenizer
    first = "".join(tokenizer.backend.id_to_token(it) or "" for it in tokenizer.frame().before)
    source = f"{{{{ {json.dumps(first)} }}}}" * bool(first) + PLAIN
    if tokenizer.end_id is None:
        raise TzooError("the model's tokenizer has no end token, so its answers cannot end.")
    extras = tokenizer.config.extras | {"chat_template": source}
    config = tokenizer.config.model_copy(update={"extras": extras})
    return Tokenizer(tokenizer.new_backend(), tokenizer.roles, tokenizer.recipe, config)


def _left_out(turn: int) -> TzooError:
    return TzooError(
        f"the model's chat template has no form for message {turn + 1}, and leaves it out. "
        "Write it as plain content."
    )


def _sources(stored: Any) -> dict[str, str]:
    """By name. tokenizer_config.json holds one template, or a list of named ones."""
    try:
        if isinstance(stored, list):
            return {each["name"]: each["template"] for each in stored}
        return {"default": stored} if isinstance(stored, str) else dict(stored)
    except (TypeError, KeyError, ValueError):
        raise TzooError("the model's chat_template is no template. Restore its files.") from None


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
