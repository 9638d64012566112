"""What a causal stack keeps between calls. Modules themselves keep no decoding state."""

from collections.abc import Hashable
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tzoo.core.errors import TzooError
from tzoo.ops.attention.plan import Mask
from tzoo.ops.tokens import Tokens

_FIRST_ROOM = 2**13


class Memory(NamedTuple):
    """An encoder's output, for a decoder to attend to."""

    hidden: Tensor
    tokens: Tokens


class Cache:
    """Pass one to successive calls, each with only the new tokens and their mask."""

    static = False
    """True in a step that is compiled or replayed: no value may be read, and no shape change."""

    def __init__(self, capacity: int = 0) -> None:
        self.capacity = capacity
        """Tokens to allocate for at once. More may follow; the buffers then grow."""
        self.length = 0
        self.memory: Memory | None = None
        self.histories: dict[Mask | None, KVCache] = {}
        """The keys and values under each pattern. Under None, inputs that will be reread."""
        self.states: dict[tuple[int, Any], tuple[Tensor, ...]] = {}
        """By layer and name: tensors with a batch axis first, for mixers that keep no keys."""
        self.constants: dict[Hashable, Any] = {}
        """What the first call derives from the weights alone, for later calls to use."""
        self._real: Tensor | None = None  # tokens in each row, once any row has had padding
        self._sources: Tensor | None = None  # the first row that each row descends from

    def place(self, tokens: Tokens) -> Tokens:
        """The new `tokens` at their positions after those seen so far."""
        start, self.length = self.length, self.length + len(tokens)
        if self._real is None and tokens.layout is not None:
            return Tokens.run(len(tokens), tokens.position.device, start)
        before = start if self._real is None else self._real
        self._real = before + tokens.real.sum(-1, keepdim=True)
        if not start:  # these keep their copy on the host, from which a kernel is planned
            return tokens
        position = (tokens.position + before) * tokens.real
        return Tokens(position, tokens.segment.expand_as(position))

    def select(self, rows: Tensor) -> None:
        """Keeps, repeats or reorders the rows of the batch, as beam search does."""

        def pick(x: Tensor) -> Tensor:
            return pick_rows(x, rows)

        def pick_tokens(tokens: Tokens) -> Tokens:
            return tokens if tokens.layout is not None else tokens.map(pick)

        self._real = None if self._real is None else pick(self._real)
        # The beams of one source share its keys, so reordering them leaves those as they are.
        before, self._sources = (
            self._sources,
            rows if self._sources is None else self._sources[rows],
        )
        same_sources = before is not None and torch.equal(before, self._sources)
        for key, state in self.states.items():
            if not (same_sources and key[-1] == "cross"):
                self.states[key] = tuple(map(pick, state))
        if self.memory and not same_sources:
            self.memory = Memory(pick(self.memory.hidden), pick_tokens(self.memory.tokens))
        for history in self.histories.values():
            history.tokens = pick_tokens(history.tokens)
            history.select(rows)

    def fork(self, rows: Tensor, more: int) -> "Cache":
        """A copy of these rows with room for `more` tokens. This cache stays as it is."""
        other = copy(self)
        other.states, other._sources = dict(self.states), None
        other.histories = {key: it.fork(more) for key, it in self.histories.items()}
        other.select(rows)
        return other

    @property
    def rewinds(self) -> bool:
        """Whether `rewind` alone forgets tokens. A state that sums them up cannot."""
        return all(key[-1] == "cross" or not state for key, state in self.states.items())

    def rewind(self, count: int) -> None:
        """Drops the keys and values of the last `count` tokens, all real and of the last call."""
        self.length -= count
        self._real = None if self._real is None else self._real - count
        for history in self.histories.values():
            history.rewind(count)

    @property
    def entries(self) -> int:
        """How many states and buffers the layers have put in."""
        return len(self.states) + sum(len(each.buffers) for each in self.histories.values())

    @property
    def nbytes(self) -> int:
        held = [*self.states.values(), *(h.buffers.values() for h in self.histories.values())]
        return sum(tensor.nbytes for tensors in held for tensor in tensors)


class KVCache:
    """The keys and values of all layers that share one pattern, with their tokens.

    Under a bounded reach the buffers hold twice that reach, and drop their older half when full:
    constant memory like a ring, with the keys still in order.
    """

    def __init__(self, pattern: Mask | None, tokens: Tokens, capacity: int) -> None:
        self.pattern = pattern
        self.tokens = tokens
        self.reach = None
        forgets = pattern and not pattern.reads_content
        if pattern and forgets and "is_global" not in pattern.mark(tokens, True, None).marks:
            self.reach = pattern.reach(True)
        self.buffers: dict[Hashable, Tensor] = {}
        self.room = self._room(len(tokens), 0, capacity)
        self._block: Tensor | None = None  # all buffers as one tensor, once rows are selected
        self._writers: Tensor | None = None  # the row that wrote each token, as of the last select

    def extend(self, new: Tokens) -> None:
        """Makes room for the tokens of another call."""
        self._refuse_late_context(new)
        oversized = self.reach is not None and self.room > 2 * (self.reach + len(new))
        if oversized or len(self.tokens) + len(new) > self.room:
            self._reallocate(len(new))
        self.tokens = joined(self.tokens, new)

    def store(self, key: Hashable, new: Tensor) -> Tensor:
        """Writes the newest keys or values of one layer, and returns all of them."""
        if key not in self.buffers:
            self.buffers[key] = new.new_empty(*new.shape[:2], self.room, new.shape[3])
        buffer, count = self.buffers[key], self.tokens.length
        if buffer.shape[0] != new.shape[0]:
            raise TzooError(f"the cache holds {len(buffer)} rows, but this call has {len(new)}.")
        buffer.narrow(2, count - new.shape[2], new.shape[2]).copy_(new)
        return buffer.narrow(2, 0, count)

    def select(self, rows: Tensor) -> None:
        """Copies only the tokens in which a row differs from the one that replaces it."""
        count, held = len(self.tokens), list(self.buffers.values())
        if not held:
            return
        writers = torch.arange(len(held[0]), device=rows.device)[:, None].repeat(1, count)
        if self._writers is not None:
            writers[:, : self._writers.shape[1]] = self._writers
        self._writers = writers[rows]
        if self._block is not None and (len(held), len(rows)) == self._block.shape[:2]:
            row, column = (self._writers != writers).nonzero(as_tuple=True)
            self._block[:, row, :, column] = self._block[:, rows[row], :, column]
            return
        shapes = [(len(rows), old.shape[1], self.room, old.shape[3]) for old in held]
        alike = len(set(shapes)) == len({old.dtype for old in held}) == 1
        self._block = held[0].new_empty(len(held), *shapes[0]) if alike else None
        for index, (key, old) in enumerate(self.buffers.items()):
            new = old.new_empty(shapes[index]) if self._block is None else self._block[index]
            new[:, :, :count] = old[:, :, :count].index_select(0, rows)
            self.buffers[key] = new

    def rewind(self, count: int) -> None:
        old, held = self.tokens, len(self.tokens) - count
        if old.layout is not None:
            self.tokens = Tokens.run(held, old.position.device, int(old.position[0, 0, 0]))
        else:
            self.tokens = old.map(lambda fact: fact[..., :held])
        self._writers = None if self._writers is None else self._writers[:, :held]

    def fork(self, more: int) -> "KVCache":
        """It shares this one's buffers until its first `select`, which must come next."""
        other = copy(self)
        other.buffers, other.room = dict(self.buffers), len(self.tokens) + more
        other._block = other._writers = None
        return other

    def _room(self, new: int, held: int, wanted: int) -> int:
        if self.reach is None:
            return max(held + new, wanted)
        # A very wide window grows to its full size only if the text gets that long.
        return max(held + new, min(2 * self.reach + 1, max(wanted, _FIRST_ROOM)))

    def _reallocate(self, new: int) -> None:
        old = self.tokens
        held = len(old) if self.reach is None else min(len(old), self.reach)
        # Padding sorts first, so each row keeps its latest real tokens.
        kept = old.real.byte().argsort(stable=True)[..., len(old) - held :]
        if old.layout is not None:
            self.tokens = Tokens.run(held, kept.device, int(old.position[0, 0, -1]) + 1 - held)
        else:
            self.tokens = old.map(lambda fact: torch.take_along_dim(fact, kept, -1))
        self.room = self._room(new, held, 2 * held + 1)
        self._block = self._writers = None
        for key, buffer in self.buffers.items():
            self.buffers[key] = buffer.new_empty(*buffer.shape[:2], self.room, buffer.shape[3])
            self.buffers[key][:, :, :held] = torch.take_along_dim(buffer, kept[..., None], 2)

    def _refuse_late_context(self, new: Tokens) -> None:
        if self.reach is not None and "is_global" in new.marks:
            raise TzooError("with a cache, pass global_attention_mask from the first call on.")
        if self.pattern and self.pattern.prefix_length is not None:
            old = self.pattern.mark(self.tokens, True, None)
            ahead = self.pattern.lookahead(old)
            assert ahead is not None
            seen_up_to = (old.position + ahead).amax(-1, keepdim=True)
            if (new.real & (new.position <= seen_up_to) & (new.position > 0)).any():
                raise TzooError(
                    "the prefix is read in both directions, so give all of it in the first cached "
                    "call, or pass shorter prefix_lengths there."
                )


def pick_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """A copy of these rows. A batch of one stands for any row."""
    return tensor.index_select(0, rows if len(tensor) > 1 else torch.zeros_like(rows))


def joined(old: Tokens, new: Tokens) -> Tokens:
    """Concatenates two `Tokens`. An attribute that one lacks is filled with zeros."""
    position = _side_by_side(old.position, new.position)
    marks = {name: F.pad(mark, (0, len(new))) for name, mark in old.marks.items()}
    for name, mark in new.marks.items():
        marks[name] = _side_by_side(old.marks.get(name, mark.new_zeros(1, 1, len(old))), mark)
    joined = Tokens(position, _side_by_side(old.segment, new.segment), marks)
    unpadded = old.layout is not None and new.layout is not None
    return replace(joined, layout=(new.layout, len(joined))) if unpadded else joined


def _side_by_side(left: Tensor, right: Tensor) -> Tensor:
    rows = max(len(left), len(right))
    return torch.cat([left.expand(rows, -1, -1), right.expand(rows, -1, -1)], -1)
