"""The messages of a conversation, from the forms in which people store them."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tzoo.core.errors import TzooError, suggest

Message = dict[str, Any]
"""`role` and `content`, with whatever else a template reads, such as `tool_calls`."""

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_OTHER_NAMES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_EXAMPLE = '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]'


def listed(cell: Any, place: str, what: str) -> list[Any]:
    """A cell that holds a list. In a CSV file that is JSON, or Python's form as pandas saves it."""
    for parse in (json.loads, ast.literal_eval):
        if isinstance(cell, str):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell)
    if not isinstance(cell, list | tuple):
        raise TzooError(f"{place}: {str(cell)[:40]!r} is no list of {what}.")
    try:  # a template gets plain values only, since it could call the methods of any other
        return json.loads(json.dumps(cell, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise TzooError(f"{place}: holds something that is not JSON ({error}).") from None


def read_messages(cell: Any, place: str) -> list[Message]:
    given = listed(cell, place, f"messages, such as {_EXAMPLE}")
    return [_message(each, f"{place}, message {n}") for n, each in enumerate(given, 1)]


def is_answer(message: Message) -> bool:
    """Whether the model is to learn it. OpenAI's format marks an answer to skip by `weight: 0`."""
    filled = message.get("content", "").strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(filled) and message.get("weight") != 0


def _message(given: Any, place: str) -> Message:
    if not isinstance(given, Mapping):
        raise TzooError(f"{place}: {str(given)[:40]!r} has no role. Write messages as {_EXAMPLE}.")
    # Parquet gives each message the keys of all, and templates would print the nulls.
    message: Message = {
        _SHAREGPT_KEYS.get(k) or k: value for k, value in given.items() if value is not None
    }
    if "role" not in message or not given.keys() & {"content", "value", "tool_calls"}:
        raise TzooError(f"{place}: needs a 'role' and a 'content', as in {_EXAMPLE}.")
    role = str(message["role"]).strip().lower()
    message["role"] = role = _OTHER_NAMES.get(role, role)
    if role not in _ROLES:  # most templates would drop the message without a word
        raise TzooError(f"{place}: no role is named '{role}'. {suggest(role, _ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise TzooError(f"{place}: its weight is {message['weight']}. Give 1 to learn it, or 0.")
    return message | {"content": _text(message.get("content", ""), place)}


def _text(content: Any, place: str) -> str:
    if isinstance(content, str | int | float):
        return str(content)
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise TzooError(f"{place}: its content {str(content)[:40]} is no text. Give only text.")
