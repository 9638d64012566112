"""Tokenized conversations, and the batches that they are packed into."""

import heapq
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.data.base import Batch, Split
from tzoo.data.cache import cached, mapped, progress
from tzoo.data.chat_template import ChatTemplate, Rendered, Tools
from tzoo.data.hashes import Hashes
from tzoo.data.messages import Message
from tzoo.data.sentences import model_inputs, padded
from tzoo.data.tokenizer import Tokenizer

_GROUP = 512  # conversations that the tokenizer spreads over all cores
# Kernels without sparsity hold a mask of a row's length squared, so rows are no longer than needed.
_ROW = 1024


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Tools
    place: str
    hashes: Hashes | None = None
    answer: None = None
    """`Pool` stratifies by this, and a conversation has no class."""


class EncodedChats:
    """Token `ids`, and which are `scored`; chat i lies from `offsets[i]` to `offsets[i + 1]`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ids, self.scored = mapped(folder / "ids", "int32"), mapped(folder / "scored", "bool")
        self.offsets = mapped(folder / "offsets", "int64")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder,)  # another process maps the files instead of copying them


def encode_chats(chats: Sequence[Conversation], key: str, tokenizer: Tokenizer) -> EncodedChats:
    """`key` differs whenever the conversations do."""
    template = ChatTemplate.of(tokenizer)
    assert template

    def rendered(chat: Conversation) -> Rendered:
        try:
            return template.with_answers(chat.messages, chat.tools)
        except TzooError as error:
            raise TzooError(f"{chat.place}: {error}") from None

    def build(folder: Path) -> None:
        pending, lengths = map(rendered, chats), [0]
        with (
            (folder / "ids").open("wb") as ids_file,
            (folder / "scored").open("wb") as scored_file,
            progress("Tokenizing", len(chats)) as advance,
        ):
            while group := list(islice(pending, _GROUP)):
                for ids, scored in template.encode(group):
                    ids_file.write(np.array(ids, np.int32).data)
                    scored_file.write(scored.data)
                    lengths.append(len(ids))
                advance(len(group))
        np.cumsum(lengths, dtype=np.int64).tofile(folder / "offsets")

    # One chat's text stands for what else a template may read, such as today's date.
    content = [key, tokenizer.fingerprint, template.sources, tokenizer.config.extras]
    return EncodedChats(cached("chats", [*content, rendered(chats[0]).text], build))


class Conversations(Split):
    """Conversations, of which the model reads at most `length` tokens and learns the answers.

    One whose answers all begin past that length is left out. Each is one example, so a batch
    has the same content on any number of devices. If `packed`, its examples then share rows.
    """

    lengths: np.ndarray

    def __init__(self, chats: EncodedChats, length: int, pad: int, packed: bool) -> None:
        self.chats, self.pad, self.packed = chats, pad, packed
        starts, ends = chats.offsets[:-1], chats.offsets[1:]
        # The last token is only predicted, so it takes no position.
        cut_ends = np.minimum(ends, starts + length + 1)
        scored = np.flatnonzero(chats.scored)
        first, last, whole = (scored.searchsorted(at) for at in (starts + 1, cut_ends, ends))
        kept = last > first
        self.starts, self.lengths = starts[kept], (cut_ends - starts - 1)[kept]
        self.left_out, self.cut = int((~kept).sum()), int((last < whole)[kept].sum())
        self.answer_tokens = int((last - first).sum())

    def __len__(self) -> int:
        return len(self.starts)

    def example(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Its ids, and which of them are scored."""
        own = slice(self.starts[row], self.starts[row] + self.lengths[row] + 1)
        return self.chats.ids[own], self.chats.scored[own]

    def batch(self, rows: np.ndarray, seeds: np.ndarray) -> Batch:
        ids, scored = zip(*map(self.example, rows), strict=True)
        if not self.packed:
            return model_inputs(ids, self.pad) | {"scored": padded(scored, 0).bool()}
        lines = _packed([*map(len, ids)])
        segments = [np.repeat(range(1, len(it) + 1), [len(ids[i]) for i in it]) for it in lines]
        joined = [[np.concatenate([each[i] for i in it]) for it in lines] for each in (ids, scored)]
        return {
            "input_ids": padded(joined[0], self.pad),
            "segment_ids": padded(segments, 0),
            "scored": padded(joined[1], 0).bool(),
        }


def _packed(sizes: Sequence[int]) -> list[list[int]]:
    """The examples of each row. The longest goes first into the emptiest, which evens them out."""
    count = max(1, sum(sizes) // max(*sizes, _ROW))
    rows: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        filled, members = rows[0]
        heapq.heapreplace(rows, (filled + sizes[index], [*members, index]))
    return sorted(sorted(members) for _, members in rows)
