"""A cache whose tensors never move or change shape, so that a step can be compiled and replayed."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tzoo.blocks.cache import Cache, KVCache, Memory, joined, pick_rows
from tzoo.core.errors import TzooError
from tzoo.ops.host import upload
from tzoo.ops.tokens import Tokens

_ALIGNMENT = 16  # torch's fused kernels copy a mask whose rows are no multiple of this


class StaticCache(Cache):
    """Continues a `Cache` by one token a row. Call `commit` after each call of the model.

    Whatever changes from step to step is a tensor that is written in place, so `length` stays 0.
    A call that is not replayed may bring several tokens. Those are kept aside until `commit`, so
    that `rewind` can drop some.
    """

    static = True

    def __init__(
        self, cache: Cache, rows: Tensor, capacity: int, source_length: int, longest: int | None
    ) -> None:
        """Takes these `rows` out of `cache`, in which padding may only precede the real tokens.

        An encoder's output is padded to `source_length`. Positions stop rising at `longest`.
        """
        super().__init__(capacity)
        self.longest, self.constants = longest, cache.constants
        self.position = pick_rows(cache.place(Tokens.run(1, rows.device)).position, rows)
        self.segment = torch.ones_like(self.position)
        self.aside = 0
        self.rings = [Ring(history, rows, capacity) for history in cache.histories.values()]
        self.histories = dict(zip(cache.histories, self.rings, strict=True))  # type: ignore[arg-type]
        self._fixed: dict[tuple[int, Any], tuple[Tensor, ...]] = {}
        for key, state in cache.states.items():
            state = tuple(pick_rows(it, rows) for it in state)
            crosses = key[-1] == "cross"
            self.states[key] = tuple(
                _padded(it, 2, source_length) if crosses else it for it in state
            )
            if not crosses:
                self._fixed[key] = self.states[key]
        if memory := cache.memory:
            self.memory = Memory(
                _padded(pick_rows(memory.hidden, rows), 1, source_length),
                memory.tokens.map(lambda fact: _padded(pick_rows(fact, rows), 2, source_length)),
            )

    def place(self, tokens: Tokens) -> Tokens:
        if len(tokens) == 1:
            return Tokens(self.position, self.segment)
        self.aside = len(tokens)
        position = self.position + torch.arange(self.aside, device=self.position.device)
        return Tokens(position, torch.ones_like(position))

    def rewind(self, count: int) -> None:
        self.aside -= count

    def commit(self, count: int = 1) -> None:
        """Moves on by `count` tokens, and copies the states that layers replaced into place."""
        changed = [
            # Cloned before any is written, as a new state may be a view of an old one.
            (old, _checked(key, old, new).clone())
            for key, state in self._fixed.items()
            for old, new in zip(state, self.states[key], strict=True)
            if new is not old
        ]
        for old, new in changed:
            old.copy_(new)
        self.roll_back()
        self.position.add_(count)
        if self.longest:  # a finished row runs on unread, and must not index past a table
            self.position.clamp_(max=self.longest - 1)
        for ring in self.rings:
            ring.commit(count)

    def roll_back(self) -> None:
        """Forgets the states that layers have replaced since the last `commit`."""
        self.states.update(self._fixed)

    def select(self, rows: Tensor) -> None:
        """Reorders in place. Rows may only replace those that have the same prompt."""
        for tensors in (*self._fixed.values(), *(ring.buffers.values() for ring in self.rings)):
            for tensor in tensors:
                tensor.copy_(tensor.index_select(0, rows))

    def grow(self, held: int, capacity: int) -> bool:
        """Makes room for more than the `held` tokens. Returns whether any tensor moved."""
        self.capacity = capacity
        growing = [ring for ring in self.rings if ring.room < ring.room_for(capacity)]
        for ring in growing:
            ring.resize(0, held, capacity)
        return bool(growing)


class Ring:
    """What a `KVCache` holds, in buffers of one size. Under a bounded reach they wrap around.

    Each token is written twice: to its own slot, which stays hidden until the next step, and to
    the last one. So the query is always the last of the keys, as every plan expects.
    """

    def __init__(self, history: KVCache, rows: Tensor, capacity: int) -> None:
        self.reach, count = history.reach, len(history.tokens)
        self.written = history.tokens.map(lambda fact: pick_rows(fact, rows))
        self.aside: Tokens | None = None
        self.buffers_aside: dict[Hashable, Tensor] = {}
        self.buffers = history.buffers  # replaced one by one, so that each old one is freed at once
        first = 0 if self.reach is None else max(count - self.reach, 0)
        self.resize(first, count, capacity, rows)

    def room_for(self, capacity: int) -> int:
        slots = 1 + (capacity if self.reach is None else min(capacity, self.reach + 1))
        return slots + -slots % _ALIGNMENT

    def resize(self, first: int, end: int, capacity: int, rows: Tensor | None = None) -> None:
        """Moves the tokens from `first` up to `end` to the start of new buffers."""
        self.room = room = self.room_for(capacity)
        self.written = self.written.map(lambda fact: _padded(fact[:, :, first:end], 2, room))
        for key, buffer in self.buffers.items():
            held = buffer[:, :, first:end]
            self.buffers[key] = _padded(held if rows is None else pick_rows(held, rows), 2, room)
        slots = torch.tensor([end - first, room - 1], device="cpu")
        self.slots = upload(slots, self.written.position.device).clone()

    @property
    def tokens(self) -> Tokens:
        visible = self.written.segment.index_fill(2, self.slots[:1], 0)
        held = replace(self.written, segment=visible)
        if self.aside is None:
            return held
        return joined(held.map(lambda fact: fact[..., :-1]), self.aside)

    def extend(self, new: Tokens) -> None:
        if len(new) > 1:
            self.aside = new
        else:
            self._write_tokens(self.slots, new.position.expand(-1, -1, 2))

    def store(self, key: Hashable, new: Tensor) -> Tensor:
        buffer = self.buffers[key]
        new = new.to(buffer.dtype)
        if self.aside is None:
            return buffer.index_copy_(2, self.slots, new.expand(-1, -1, 2, -1))
        self.buffers_aside[key] = new
        return torch.cat([buffer[:, :, :-1], new], 2)

    def commit(self, count: int) -> None:
        """Moves on by `count` tokens. Those that were kept aside now go to their slots."""
        ring = self.room - 1
        if self.aside is not None:
            kept = torch.arange(max(count - ring, 0), count, device=self.slots.device)
            slots = (self.slots[0] + kept) % ring
            self._write_tokens(slots, self.aside.position[..., kept])
            for key, new in self.buffers_aside.items():
                self.buffers[key].index_copy_(2, slots, new.index_select(2, kept))
            self.aside, self.buffers_aside = None, {}
        self.slots[:1].add_(count).remainder_(ring)

    def _write_tokens(self, slots: Tensor, positions: Tensor) -> None:
        self.written.position.index_copy_(2, slots, positions)
        self.written.segment.index_fill_(2, slots, 1)
        for mark in self.written.marks.values():
            mark.index_fill_(2, slots, 0)


def _padded(tensor: Tensor, axis: int, size: int) -> Tensor:
    """With zeros, since a masked key that held a NaN would still spoil the sum."""
    later = [0, 0] * (tensor.ndim - 1 - axis)
    return F.pad(tensor, [*later, 0, size - tensor.shape[axis]]).contiguous()


def _checked(key: tuple[int, Any], old: Tensor, new: Tensor) -> Tensor:
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        raise TzooError(
            f"a state of layer {key[0]} changed from {old.dtype} {tuple(old.shape)} to {new.dtype} "
            f"{tuple(new.shape)}. Keep its shape and type, or remove static_decoding from its part."
        )
    return new
