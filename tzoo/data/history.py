"""What a model has been trained on, as hashes, so that none of it is ever drawn as held out."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from tzoo.data.hashes import Hashes, among, hash_set


class Tail(NamedTuple):
    """What was held out of one running text."""

    spans: np.ndarray
    """Rows of (the split's number, first character, end)."""
    passages: np.ndarray
    """The hashes of its passages that were never trained on."""


@dataclass(frozen=True, eq=False, repr=False)
class SeenData:
    """Sorted hashes of the examples that a model was trained on or that were held out from it."""

    trained: np.ndarray = field(default_factory=hash_set)
    """Every input, passage and target text that training held."""
    held_out: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By split, the inputs that were drawn for it. A later draw takes these first."""
    tails: Mapping[str, Tail] = field(default_factory=dict)
    """The held-out spans of each running text, keyed by text and fractions, to split it alike."""

    def __bool__(self) -> bool:
        return bool(len(self.trained))

    @classmethod
    def of(cls, train: Sequence[Hashes], held_out: Mapping[str, np.ndarray]) -> Self:
        hashes = [each for row in train for each in (row.key, *row.parts, *row.answer)]
        return cls(hash_set(hashes), held_out)

    def merged(self, later: "SeenData") -> "SeenData":
        """Both histories. What one held out and the other trained on is held out no longer."""
        if not (self and later) or self is later:
            return self or later
        held_out = {}
        for name in dict.fromkeys([*self.held_out, *later.held_out]):
            old, new = (each.held_out.get(name, hash_set()) for each in (self, later))
            old = old[~among(old, later.trained) & ~later.was_held_out(old)]
            held_out[name] = hash_set(old, new[~among(new, self.trained) | self.was_held_out(new)])
        tails = {
            key: tail
            for own, other in ((self, later), (later, self))
            for key, tail in own.tails.items()
            if not among(tail.passages, other.trained).any()
        }
        return SeenData(hash_set(self.trained, later.trained), held_out, tails)

    def was_held_out(self, keys: np.ndarray) -> np.ndarray:
        return among(keys, hash_set(*self.held_out.values()))

    def holds(self, rows: Sequence[Hashes], pairs_by_parts: bool = True) -> np.ndarray:
        """Whether each input was trained on, either whole or as all of its passages."""
        found = among(keys_of(rows), self.trained)
        several = [
            number
            for number, row in enumerate(rows if self else ())
            if row.parts and (row.is_one_text or pairs_by_parts)
        ]
        if several:
            parts = np.array([part for number in several for part in rows[number].parts], np.int64)
            starts = np.cumsum([0, *(len(rows[number].parts) for number in several[:-1])])
            found[several] |= np.logical_and.reduceat(among(parts, self.trained), starts)
        return found

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns all arrays by name, for saving."""
        arrays = {"trained": self.trained}
        arrays |= {f"held_out.{name}": keys for name, keys in self.held_out.items()}
        for key, tail in self.tails.items():
            arrays |= {f"spans.{key}": tail.spans, f"passages.{key}": tail.passages}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        def group(kind: str) -> dict[str, np.ndarray]:
            named = ((*name.partition("."), array) for name, array in arrays.items())
            return {name: array for start, _, name, array in named if start == kind}

        passages = group("passages")
        tails = {key: Tail(it.reshape(-1, 3), passages[key]) for key, it in group("spans").items()}
        return cls(arrays["trained"], group("held_out"), tails)

    @cached_property
    def fingerprint(self) -> str:
        content = hashlib.sha256()
        for name, array in sorted(self.arrays().items()):
            content.update(f"{name} {array.size}".encode())
            content.update(np.ascontiguousarray(array).data)
        return content.hexdigest()[:32]


def keys_of(rows: Sequence[Hashes]) -> np.ndarray:
    return np.array([row.key for row in rows], np.int64)
