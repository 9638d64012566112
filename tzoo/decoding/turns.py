"""When a prompt is a turn of a chat, and where the model's answer to it ends."""

from collections.abc import Mapping, Sequence
from typing import Any

from tzoo.core.errors import TzooError
from tzoo.data.chat_template import ChatTemplate
from tzoo.data.messages import Message, read_messages
from tzoo.decoding.options import Generation, as_list
from tzoo.decoding.prompts import has_source
from tzoo.models.base import Model

_ANSWER_TOKENS = 512


def template_for(model: Model, chat: bool | None, needed: bool = False) -> ChatTemplate | None:
    """The template that its prompts go into. Messages and system prompts make one `needed`."""
    if chat is False and needed:
        raise TzooError("messages and a system prompt need the chat template. Leave chat on.")
    # A model that last learnt the answers to a table's bare prompts knows them in that form.
    knows_bare_prompts = any(layout.holds == "prompt" for layout in model.layouts)
    if not (chat or needed) and (chat is False or knows_bare_prompts):
        return None
    template = None if has_source(model) else ChatTemplate.of(model.tokenizer)
    if (chat or needed) and not template:
        raise TzooError(
            "this model has no chat template, so it reads no messages or system prompt. Give it a "
            "plain text, or first train a decoder with data.type=chat."
        )
    return template


def messages_of(prompt: str | Sequence[Message], system: str | None) -> list[Message]:
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = read_messages(given, "the prompt")
    if not messages or messages[-1]["role"] == "assistant":
        raise TzooError("the prompt leaves nothing to answer. End it with a user's message.")
    if system is None:
        return messages
    if messages[0]["role"] == "system":
        raise TzooError("the messages begin with a system prompt already. Give one of the two.")
    return read_messages([{"role": "system", "content": system}], "system") + messages


def turn_ends(model: Model, template: ChatTemplate) -> list[int]:
    """The model's own end tokens and its template's, which many checkpoints leave out."""
    own = model.generation.get("eos_token_id", model.special.end)
    return list(dict.fromkeys([*as_list(own), *template.end_ids]))


def stopping(model: Model, settings: Generation, given: Mapping[str, Any]) -> Generation:
    """`settings` that stop at the end of the turn, unless the caller has `given` other ends."""
    template = ChatTemplate.of(model.tokenizer)
    if not template or given.get("eos_token_id") is not None:
        return settings
    return settings.model_copy(update={"eos_token_id": tuple(turn_ends(model, template))})


def usual_length(model: Model) -> int:
    """The most tokens of an answer, if no option says."""
    return max(_ANSWER_TOKENS, 2 * (model.longest_target or 0))
