"""Conversations, for instruction tuning."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, islice
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from tzoo.core.errors import TzooError
from tzoo.core.notices import Notice
from tzoo.core.options import Choice
from tzoo.data.base import LONGEST, Data, DataSource, Form, Length, Needs
from tzoo.data.cache import key_of
from tzoo.data.chat_template import PLAIN, ChatTemplate, with_template
from tzoo.data.conversations import Conversation, Conversations, encode_chats
from tzoo.data.corpus import Stream, fit, settle
from tzoo.data.hashes import Hashes, hash_of, plain
from tzoo.data.holdout import UserFiles, files_by_split
from tzoo.data.label_column import TableOptions
from tzoo.data.layout import Layout, optional_cell
from tzoo.data.messages import Message, is_answer, listed, read_messages
from tzoo.data.notices import cut_notices, unknown_notices
from tzoo.data.pool import Pool
from tzoo.data.rows import MissingColumn, Row, read_rows
from tzoo.data.template_sandbox import compiled
from tzoo.data.tokenizer import Tokenizer
from tzoo.data.tokenizer_types import TokenizerType

# The columns that are looked for if none is named, in this order.
_USUAL_COLUMNS = (
    *(("messages",), ("conversations",)),
    *(("prompt", "answer"), ("prompt", "completion"), ("prompt", "response")),
)
_LISTED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']""")  # as a CSV file has them
_SEARCHED = 200  # conversations in which unknown characters are looked up
_BATCH_SIZE, _EPOCHS = 8, 3
_EPOCHS_FOR_FACTS, _FEWEST_STEPS, _MOST_STEPS_FOR_FACTS = 20, 100, 300
_FEWEST_TO_DIVIDE = 200  # conversations, of which the usual tenth is then 20
_PLAIN_TEMPLATE = Notice(
    "changed",
    "",
    "The model has no chat template, so it learns a plain one, in which 'User:' and 'Assistant:' "
    "head the turns. That template is saved with it.",
)


class Chat(TableOptions, UserFiles, DataSource):
    """Conversations in the model's chat template. Only the assistant's answers are learnt."""

    forms: ClassVar[tuple[Form, ...]] = ("text",)

    messages: str | None = None
    """The column with each conversation's list of messages. Unset, `messages` if there is one."""
    prompt: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Instead, the column of the prompt, or several to join by blank lines. Unset, `prompt`."""
    answer: str | None = None
    """The column of the prompt's answer. Unset, `answer`, `completion` or `response`."""
    tokenizer: Annotated[TokenizerType, Choice("tokenizer")] | None = None
    """Fitted on the training conversations. Unset, a trained model's own, or else `bpe`."""
    length: Length | None = None
    """Longer conversations lose their end. Unset, they are read whole if the model can."""

    def prepare(self, needs: Needs) -> Data:
        if not needs.shifted:
            raise TzooError("data: chat data teaches a decoder to answer. Set task=causal_lm.")
        kind, pool = settle(self.tokenizer, "bpe", needs), self.pool(needs).drawn(needs)
        keys = {name: key_of([chat[:2] for chat in chats]) for name, chats in pool.splits.items()}
        data = Data.within({}, keys, needs, self.length)
        tokenizer = needs.tokenizer
        if tokenizer is None:
            texts = [_plain_text(chat) for chat in pool.splits.get("train", [])]
            tokenizer = fit(kind, needs, [Stream.of(texts)] * bool(texts)).reframed("start", None)
        elif not ChatTemplate.of(tokenizer):
            data.notices.append(_PLAIN_TEMPLATE)
        data.tokenizer = with_template(tokenizer)
        for name, chats in pool.splits.items():
            self._add_split(data, name, chats, data.tokenizer, needs)
        pool.record(data, needs)
        return data

    def pool(self, needs: Needs) -> Pool[Conversation]:
        files = files_by_split(self.files(), needs)
        self.refuse_unread_for(files, needs)
        if self.messages:
            self.refuse_set(needs, ("prompt", "answer"), "data.messages holds the conversations")
        columns = {file: self._columns(file) for each in files.values() for file in each}
        splits: dict[str, list[Any]] = {}
        notices = []
        for name, each in files.items():
            chats = [chat for file in each for chat in self._read(file, columns[file])]
            splits[name] = []
            unanswered: list[Any] = []
            for chat in chats:
                is_answered = any(map(is_answer, chat.messages[1:]))
                (splits[name] if is_answered else unanswered).append(chat)
            if not splits[name]:
                raise TzooError(
                    f"data.{name}: holds no answer to learn. Check its files and columns: an "
                    "answer is a message with the role 'assistant' that follows another."
                )
            if unanswered:
                text = (
                    f"{len(unanswered):,} of its {len(chats):,} conversations have no answer and "
                    f"are left out. The first is at {unanswered[0].place}."
                )
                notices.append(Notice("unread", name, text))
        layouts = [
            Layout(names[:-1], "chat", self.header, self.encoding)
            for names in dict.fromkeys(columns.values())
            if names[1:]
        ]
        splits = {name: _hashed(chats) for name, chats in splits.items()}
        return Pool(splits, self.fractions(), "conversations", (*layouts[:1],), (*notices,))

    @classmethod
    def with_run_defaults(cls, run: Mapping[str, Any]) -> Mapping[str, Any]:
        train = run.get("train", {})
        if isinstance(train, Mapping):
            # Packed batches have no padding to save, so they may as well be drawn at random.
            usual: dict[str, Any] = {"group_by_length": False}
            if not (train.get("batch_size") or train.get("batch_tokens")):
                usual["batch_size"] = _BATCH_SIZE
            train = {**train, **{key: it for key, it in usual.items() if train.get(key) is None}}
        return {**run, "task": run.get("task", "causal_lm"), "train": train}

    def reason_to_learn_whole(self) -> str | None:
        """A small file is most often a list of facts, and those held out would never be learnt."""
        files = files_by_split(self.files(), Needs("text")).get("train", [])
        chats = (chat for file in files for chat in self._read(file, self._columns(file)))
        if not 0 < len(list(islice(chats, _FEWEST_TO_DIVIDE))) < _FEWEST_TO_DIVIDE:
            return None
        return (
            "No conversation is held out for validation, since there are fewer than "
            f"{_FEWEST_TO_DIVIDE}. For a score, set data.val to a file or a fraction."
        )

    def fine_tuning_steps(self, steps_per_epoch: Callable[[], int]) -> int:
        """A few facts need many more passes than a large set does."""
        per_epoch = steps_per_epoch()
        for_facts = min(_EPOCHS_FOR_FACTS * per_epoch, _MOST_STEPS_FOR_FACTS)
        return max(_EPOCHS * per_epoch, for_facts, _FEWEST_STEPS)

    def _columns(self, file: Path) -> tuple[str, ...]:
        """The column of messages, or those of the prompt and then that of its answer."""
        prompt = (self.prompt,) if isinstance(self.prompt, str) else self.prompt
        choices: Any = [(self.messages,)] if self.messages else _USUAL_COLUMNS
        if prompt or self.answer:
            pairs = (each for each in choices if each[1:])
            choices = [(*(prompt or each[:1]), self.answer or each[1]) for each in pairs] or choices
        errors = []
        for columns in dict.fromkeys(choices):
            try:
                next(read_rows(file, columns, self.encoding, self.header), None)
                return columns
            except MissingColumn as error:
                errors.append(error.cause)
        raise TzooError(
            f"{errors[0]} Chat data has a column 'messages', or the columns 'prompt' and 'answer'. "
            "Name yours with data.messages, or with data.prompt and data.answer."
        )

    def _read(self, file: Path, columns: tuple[str, ...]) -> Iterator[Conversation]:
        for row in read_rows(file, columns, self.encoding, self.header, whole=True):
            if not any(cell not in (None, "") for cell in row.cells):
                continue
            messages = _exchange(row) if columns[1:] else read_messages(row.cells[0], row.place)
            system, tools = (optional_cell(row, name) for name in ("system", "tools"))
            if system and not any(message["role"] == "system" for message in messages):
                messages = (
                    read_messages([{"role": "system", "content": system}], row.place) + messages
                )
            yield Conversation(
                messages, listed(tools, row.place, "tools") if tools else None, row.place
            )

    def _add_split(
        self, data: Data, name: str, chats: list[Conversation], tokenizer: Tokenizer, needs: Needs
    ) -> None:
        encoded = encode_chats(chats, data.fingerprints[name], tokenizer)
        sizes, trains = np.diff(encoded.offsets) - 1, name == "train"
        length = needs.length_for(self.length, sizes)
        # A held-out conversation is scored whole, as far as the model has positions.
        most = length if trains else needs.max_length or max(self.length or 0, LONGEST)
        # Held-out ones keep a row each, since each has its own score.
        split = Conversations(encoded, most, tokenizer.pad_id or 0, trains and needs.packs)
        fix = (
            "The model has no more positions." if most == needs.max_length else "Raise data.length."
        )
        if not len(split):
            raise TzooError(f"data.{name}: every answer begins after {most:,} tokens. {fix}")
        data.splits[name] = split
        data.reach(min(length, int(split.lengths.max())))
        unknown = int(np.count_nonzero(encoded.ids == tokenizer.unknown_id))
        data.count(name, examples=len(split), tokens=int(split.lengths.sum()), unknown=unknown)
        data.count(name, answer_tokens=split.answer_tokens)
        data.count(name, truncated=split.cut, left_out=split.left_out)
        data.notices += cut_notices(
            name, split.cut, len(chats), "conversations", most, sizes.max(), needs.max_length
        )
        if split.left_out:
            text = (
                f"{split.left_out:,} of its {len(chats):,} conversations are left out, because "
                f"their first answer begins after {most:,} tokens. {fix}"
            )
            data.notices.append(Notice("cut", name, text))
        if unknown:
            places = np.flatnonzero(encoded.ids == tokenizer.unknown_id)
            faulty = np.unique(encoded.offsets.searchsorted(places, "right") - 1)[:_SEARCHED]
            texts = (
                text for row in faulty for text in tokenizer.unknown_in(_plain_text(chats[row]))
            )
            data.notices += unknown_notices(name, unknown, texts, "conversations")


def _exchange(row: Row) -> list[Message]:
    """A prompt and its answer. Each is a text, or a list of messages as TRL has them."""
    *prompts, answer = row.cells
    written = all(isinstance(cell, str) and _LISTED_MESSAGES.match(cell) for cell in row.cells)
    if len(prompts) == 1 and (written or isinstance(prompts[0], list)):
        # The prompt's own answers are context, and not what this row teaches.
        messages = [each | {"weight": 0} for each in read_messages(prompts[0], row.place)]
    else:
        texts = (row.text(index).strip() for index in range(len(prompts)))
        messages = [{"role": "user", "content": "\n\n".join(filter(None, texts))}]
    if written or isinstance(answer, list):
        return messages + read_messages(answer, row.place)
    return [*messages, {"role": "assistant", "content": row.text(-1).strip()}]


def _plain_text(chat: Conversation) -> str:
    """Its text in the plain template, without special tokens."""
    messages = [{"role": each["role"], "content": each["content"]} for each in chat.messages]
    return compiled(PLAIN).render(messages=messages, eos_token="")


def _hashed(chats: list[Conversation]) -> list[Conversation]:
    """Conversations are copies if all but their answers are equal, or if one continues the other.

    Data sets often hold one dialogue several times, each time with one more turn.
    """
    stages = [_stages(chat) for chat in chats]
    longest: dict[int, int] = {}
    for own in sorted(stages, key=len):
        longest |= dict.fromkeys(own, own[-1])
    return [
        chat._replace(hashes=Hashes(longest[own[-1]], (own[-1],), tuple(own[:-1])))
        for chat, own in zip(chats, stages, strict=True)
    ]


def _stages(chat: Conversation) -> list[int]:
    """For each of the assistant's turns, a hash of what the others had said until then."""
    said = accumulate(plain(it["content"]) * (it["role"] != "assistant") for it in chat.messages)
    turns = zip(chat.messages, said, strict=True)
    return [hash_of(text.encode()) for it, text in turns if it["role"] == "assistant"]
