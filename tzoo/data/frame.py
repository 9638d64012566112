"""The special tokens around a model's input, and how texts are cut to fit between them."""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

Ids = TypeVar("Ids", list[int], np.ndarray)


@dataclass(frozen=True)
class Frame:
    """The special ids that a tokenizer puts around one text or two."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    second_type: int = 0
    """The token type of the second text."""
    cuts_start: bool = False
    """A text that is too long loses its start, not its end."""

    def __len__(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def shares(self, first: Any, second: Any, length: int) -> tuple[Any, Any]:
        """How many tokens of two texts fit in `length`. The longer one is cut first.

        Takes numbers or arrays. An odd last token goes to the longer text, as in `transformers`.
        """
        room = length - len(self)
        half = room // 2 + (room % 2) * (first > second)
        kept = np.minimum(first, np.maximum(room - second, half))
        return kept, np.minimum(second, room - kept)

    def kept(self, ids: Ids, count: int) -> Ids:
        """The `count` ids that are left when a text is cut."""
        return ids[max(len(ids) - count, 0) :] if self.cuts_start else ids[:count]
