"""Each token's document and position. This describes padding, packing and cache offsets."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tzoo.core.errors import TzooError


def readable(x: Tensor) -> bool:
    """Whether Python may branch on its values: not while costs are counted or a graph exported."""
    return not (x.is_meta or torch.compiler.is_exporting())


@dataclass(frozen=True, eq=False)
class Tokens:
    """Per-token attributes, each of shape (batch or 1, heads or 1, length).

    Patterns and biases get them with one more axis, so that queries broadcast against keys.
    """

    position: Tensor
    """Counts the real tokens of each document from 0."""
    segment: Tensor
    """Numbers the documents of a row from 1. Padding is 0."""
    marks: Mapping[str, Tensor] = field(default_factory=dict)
    """Further attributes, read as `tokens["row"]`: `is_global`, a patch's `row`, `column`, ..."""
    layout: Hashable | None = None
    """Set if all rows are one unpadded document. Equal layouts mean equal tokens."""
    edges: Tensor | None = None
    """(batch, documents, documents): true where one reads another, by extra-hop attention."""

    def __getitem__(self, name: str) -> Tensor:
        return self.marks[name]

    def __len__(self) -> int:
        return self.length

    @property
    def length(self) -> int:
        """Use this in code that is exported: `len` would fix the graph at the traced length."""
        return self.position.shape[-1]

    @classmethod
    def run(cls, length: int, device: torch.device, start: int = 0) -> "Tokens":
        """One document without padding."""
        position = torch.arange(start, start + length, device=device).view(1, 1, -1)
        return cls(position, torch.ones_like(position), layout=(start, length, device))

    @classmethod
    def of(
        cls, ids: Tensor, attention_mask: Tensor | None = None, segment_ids: Tensor | None = None
    ) -> "Tokens":
        """The tokens of a (batch, length) input, padded anywhere, packed, or both."""
        for name, given in (("attention_mask", attention_mask), ("segment_ids", segment_ids)):
            if given is not None and given.shape != ids.shape:
                raise TzooError(
                    f"{name} has shape {tuple(given.shape)}; give it the shape of the ids, "
                    f"{tuple(ids.shape)}."
                )
        if segment_ids is None:
            if attention_mask is None or (readable(attention_mask) and attention_mask.all()):
                return cls.run(ids.shape[1], ids.device)
            segment = attention_mask.bool().long()[:, None]
            return cls((segment.cumsum(-1) - 1) * segment, segment)
        given = segment_ids if attention_mask is None else segment_ids * attention_mask.bool()
        given = given[:, None]
        real = given != 0
        count = real.cumsum(-1)
        index = torch.arange(ids.shape[1], device=ids.device)
        previous = given.gather(-1, (index * real).cummax(-1).values).roll(1, -1)
        starts = real & ((count == 1) | (given != previous))
        position = count - (count * starts).cummax(-1).values
        return cls(position * real, starts.cumsum(-1) * real)

    @property
    def real(self) -> Tensor:
        return self.segment > 0

    def lengths(self) -> Tensor:
        """The length of each token's document."""
        sizes = self.segment.new_zeros(*self.segment.shape[:-1], self.length + 1)
        return sizes.scatter_add_(-1, self.segment, self.real.long()).gather(-1, self.segment)

    def marked(self, **marks: Tensor) -> "Tokens":
        """Returns a copy with more attributes. It has no `layout`, since they may vary by call."""
        return replace(self, marks={**self.marks, **marks}, layout=None)

    def with_global(self, chosen: Tensor) -> "Tokens":
        """With `chosen` tokens seeing and seen by their whole document, under any pattern."""
        return self.marked(is_global=(chosen & self.real) | self.marks.get("is_global", False))

    def with_cls(self) -> "Tokens":
        """With the first token of each document global."""
        layout = self.layout and (self.layout, "cls")
        return replace(self.with_global(self.position == 0), layout=layout)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Tokens":
        marks = {name: change(mark) for name, mark in self.marks.items()}
        return Tokens(change(self.position), change(self.segment), marks)

    def last(self, count: int) -> "Tokens":
        return self.map(lambda fact: fact.narrow(-1, self.length - count, count))

    def as_queries(self, index: slice | Tensor = slice(None)) -> "Tokens":
        return self.map(lambda fact: fact[:, :, index, None])

    def as_keys(self, index: slice | Tensor = slice(None)) -> "Tokens":
        return self.map(lambda fact: fact[:, :, None, index])
