"""Each token's document and position. This describes padding, packing and cache offsets."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.ops.cpu_graphs import is_recording
from tzoo.ops.host import is_on_host, on_host, upload, with_host_copy


def readable(x: Tensor) -> bool:
    """Whether Python may branch on its values: not while costs are counted or a graph traced."""
    return not (x.is_meta or torch.compiler.is_compiling() or is_recording())


def out_of_range(indices: Tensor, limit: int, complaint: str) -> int | None:
    """An index that is not in `range(limit)`, if the host can see one without waiting.

    Otherwise a CUDA device checks them, and stops with the `complaint`.
    """
    if not readable(indices):
        return None
    if indices.is_cuda and not is_on_host(indices):
        torch._assert_async(((indices >= 0) & (indices < limit)).all(), complaint)
        return None
    extremes = torch.stack(on_host(indices).aminmax()).tolist()
    return next((it for it in extremes if not 0 <= it < limit), None)


@dataclass(frozen=True, eq=False)
class Tokens:
    """Per-token attributes, each of shape (batch or 1, heads or 1, length).

    Patterns and biases get them with one more axis, so that queries broadcast against keys.
    They are worked out on the host, which keeps a copy, so that planning never waits for a device.
    """

    position: Tensor
    """Counts the real tokens of each document from 0."""
    segment: Tensor
    """Numbers the documents of a row from 1. Padding is 0."""
    marks: Mapping[str, Tensor] = field(default_factory=dict)
    """Further attributes, read as `tokens["row"]`: `is_global`, a patch's `row`, `column`, ..."""
    layout: Hashable | None = None
    """Set if all rows are one unpadded document. Equal layouts mean equal tokens.

    It is a `Subset` where each row holds only some of its document's tokens.
    """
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
        segment = torch.ones_like(position)
        if not position.is_cpu and readable(position):
            host = cls.run(length, torch.device("cpu"), start)
            position = with_host_copy(position, host.position)
            segment = with_host_copy(segment, host.segment)
        return cls(position, segment, layout=(start, length, device))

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
        given = attention_mask if segment_ids is None else segment_ids
        if given is None:
            return cls.run(ids.shape[1], ids.device)
        if not readable(given):
            return cls._counted(attention_mask, segment_ids)
        host = cls._counted(
            *(it if it is None else on_host(it) for it in (attention_mask, segment_ids))
        )
        if (host.segment == 1).all():
            return cls.run(ids.shape[1], ids.device)
        return host.map(lambda fact: upload(fact, given.device))

    @classmethod
    def _counted(cls, attention_mask: Tensor | None, segment_ids: Tensor | None) -> "Tokens":
        if segment_ids is None:
            assert attention_mask is not None
            segment = attention_mask.bool().long()[:, None]
            return cls((segment.cumsum(-1) - 1) * segment, segment)
        given = segment_ids if attention_mask is None else segment_ids * attention_mask.bool()
        given = given[:, None]
        real = given != 0
        count = real.cumsum(-1)
        index = torch.arange(given.shape[-1], device=given.device)
        previous = given.gather(-1, (index * real).cummax(-1).values).roll(1, -1)
        starts = real & ((count == 1) | (given != previous))
        position = count - (count * starts).cummax(-1).values
        return cls(position * real, starts.cumsum(-1) * real)

    @property
    def real(self) -> Tensor:
        return self.segment > 0

    @property
    def facts(self) -> tuple[Tensor, ...]:
        return self.position, self.segment, *self.marks.values()

    @property
    def is_on_host(self) -> bool:
        """Whether `host` can be read, and without waiting."""
        return readable(self.position) and all(map(is_on_host, self.facts))

    @property
    def host(self) -> "Tokens":
        """The same tokens on the CPU, for Python to branch on."""
        if self.position.is_cpu:
            return self
        return replace(self.map(on_host), layout=self.layout, edges=self.edges)

    def through_host(self, change: Callable[["Tokens"], "Tokens"]) -> "Tokens":
        """`change(self)`, worked out on the host if it has the tokens. It then has the result."""
        if self.position.is_cpu or not self.is_on_host:
            return change(self)
        host, device = self.host, self.position.device
        there = dict(zip(map(id, host.facts), self.facts, strict=True))
        changed = change(host)
        moved = changed.map(lambda it: there[id(it)] if id(it) in there else upload(it, device))
        return replace(moved, layout=changed.layout, edges=changed.edges)

    def beside(self, x: Tensor) -> Tensor:
        """`x` on the device of these tokens."""
        return on_host(x) if self.position.is_cpu else upload(x, self.position.device)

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
        layout = None if self.layout is None else (self.layout, "cls")
        return replace(
            self.through_host(lambda it: it.with_global(it.position == 0)), layout=layout
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> "Tokens":
        marks = {name: change(mark) for name, mark in self.marks.items()}
        return Tokens(change(self.position), change(self.segment), marks)

    def subset(self, index: Tensor) -> "Tokens":
        """The tokens at `index`, (batch, count) and rising, of one unpadded document."""

        def picked(tokens: Tokens) -> Tokens:
            places = (index if index.device == tokens.position.device else on_host(index))[:, None]
            return tokens.map(lambda fact: fact.take_along_dim(places, -1))

        some = self.through_host(picked) if is_on_host(index) else picked(self)
        return replace(some, layout=Subset(self, index))

    @property
    def has_gaps(self) -> bool:
        """Whether tokens are left out, so that neighbours in a row may lie far apart."""
        return isinstance(self.layout, Subset)

    def last(self, count: int) -> "Tokens":
        return self.map(lambda fact: fact.narrow(-1, self.length - count, count))

    def as_queries(self, index: slice | Tensor | None = None) -> "Tokens":
        return self.map(lambda fact: (fact if index is None else fact[:, :, index])[:, :, :, None])

    def as_keys(self, index: slice | Tensor | None = None) -> "Tokens":
        return self.map(lambda fact: (fact if index is None else fact[:, :, index])[:, :, None])


@dataclass(frozen=True, eq=False)
class Subset:
    """The layout of `whole.subset(index)`. It equals no other, as each batch has its own."""

    whole: Tokens
    index: Tensor
