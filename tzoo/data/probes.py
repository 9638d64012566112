"""Generated tasks that tell attention patterns and recurrent mixers apart, at any length."""

import random
import statistics
from abc import abstractmethod
from collections.abc import Callable
from functools import cache
from itertools import accumulate, pairwise, permutations
from math import ceil
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import tokenizers
import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from tzoo.core.errors import TzooError
from tzoo.data.base import Batch, Data, DataSource, Form, Length, Needs, Split
from tzoo.data.cache import key_of
from tzoo.data.holdout import SPLITS
from tzoo.data.tokenizer import Tokenizer
from tzoo.data.tokenizer_types import ROLES

Sample = dict[str, np.ndarray]
"""One row of a batch."""

_SPECIALS = list(dict.fromkeys(ROLES.values()))
START, END = (_SPECIALS.index(ROLES[role]) for role in ("start", "end"))
FIRST = len(_SPECIALS)  # the id of a probe's first word
_Symbols = Annotated[int, Field(ge=2, le=100_000)]


class Probe(DataSource):
    """Examples that follow from their index, so none is stored and every seed sees the same."""

    length: Length | None = None
    """Tokens in an example: 128 by default, or the model's `max_length` if that is less."""
    train: Annotated[int, Field(ge=1, le=10**8)] = 100_000
    """How many training examples there are."""
    val: NonNegativeInt = 512
    """How many validation examples."""
    test: NonNegativeInt = 0
    """How many test examples."""

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The names of the classes or tags, if it has any."""
        return None

    @abstractmethod
    def words(self) -> list[str]:
        """The vocabulary, which does not depend on the length."""

    @abstractmethod
    def shortest(self) -> int: ...

    @abstractmethod
    def sample(self, draw: np.random.Generator, width: int, form: Form) -> Sample: ...

    def in_training(self) -> Self:
        """The probe that training examples are drawn from."""
        return self

    def prepare(self, needs: Needs) -> Data:
        self.refuse_unread(needs)
        name, length = self.entry().name, needs.length(self.length, 128)
        if needs.form == "text" and not needs.shifted:
            raise TzooError(f"data: '{name}' scores chosen next tokens. Use the task causal_lm.")
        if needs.prefix:
            raise TzooError(f"task.prefix: '{name}' has symbols and no words. Remove it.")
        if length < self.shortest():
            raise TzooError(f"data.length: '{name}' needs at least {self.shortest()}. Raise it.")
        tokenizer = self._tokenizer(needs.form)
        if needs.tokenizer and needs.tokenizer.backend.get_vocab() != tokenizer.backend.get_vocab():
            raise TzooError(
                f"data: '{name}' has its own vocabulary, which is not the model's. "
                "Use a model that was trained on it with the same symbols."
            )
        data = Data({}, {}, length, tokenizer, labels=self.labels)
        recipe = self.dump() | {"length": length} | dict.fromkeys(SPLITS)
        for number, split in enumerate(SPLITS):
            if count := getattr(self, split):
                width = length + needs.shifted if needs.form == "text" else length
                probe = self.in_training() if split == "train" else self
                data.splits[split] = Generated(probe, tokenizer, needs.form, width, number, count)
                data.fingerprints[split] = key_of(recipe, needs.form, split, count)
                data.counts[f"{split}/examples"] = count
        return data

    def _tokenizer(self, form: Form) -> Tokenizer:
        vocabulary = {word: index for index, word in enumerate([*_SPECIALS, *self.words()])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, ROLES["unknown"]))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        backend.add_special_tokens(_SPECIALS)
        before, after = {"pairs": (None, "end"), "classes": ("cls", "sep")}.get(form, (None, None))
        return Tokenizer(backend, ROLES).reframed(before, after)


class Generated(Split):
    def __init__(
        self, probe: Probe, tokenizer: Tokenizer, form: Form, width: int, number: int, count: int
    ) -> None:
        self.probe, self.tokenizer, self.form = probe, tokenizer, form
        self.width: int = width
        self.number, self.count = number, count

    def __len__(self) -> int:
        return self.count

    def batch(self, rows: np.ndarray, seeds: np.ndarray) -> Batch:
        draws = (np.random.default_rng([self.number, row]) for row in rows)
        samples = [self.probe.sample(draw, self.width, self.form) for draw in draws]
        batch = {key: torch.from_numpy(np.stack([s[key] for s in samples])) for key in samples[0]}
        if self.form != "text":
            batch["attention_mask"] = torch.ones_like(batch["input_ids"], dtype=torch.bool)
        return batch

    def references(self, rows: np.ndarray) -> list[str]:
        return [self.tokenizer.decode(ids) for ids in self.batch(rows, rows)["target_ids"]]


class KeysAndValues(Probe):
    """Each example pairs keys with values at random, so that they can only be looked up."""

    forms: ClassVar[tuple[Form, ...]] = ("text",)

    pairs: PositiveInt = 8
    """How many pairs an example holds."""
    symbols: _Symbols = 64
    """How many keys there are to draw from, and how many values."""

    def words(self) -> list[str]:
        return [*(f"{kind}{index}" for kind in "kv" for index in range(self.symbols)), "."]

    def shortest(self) -> int:
        if self.pairs > self.symbols:
            raise TzooError(f"data.pairs: there are only {self.symbols} keys. Raise data.symbols.")
        return 4 * self.pairs

    def draw_pairs(self, draw: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        keys = FIRST + draw.choice(self.symbols, self.pairs, replace=False)
        return keys, FIRST + self.symbols + draw.integers(self.symbols, size=self.pairs)


class Recall(KeysAndValues):
    """Key-value pairs, then each key again at a random place; its value is what is scored."""

    distance: NonNegativeInt = 0
    """Held-out examples ask each key more than this many tokens after the pairs."""

    def in_training(self) -> Self:
        return self.changed({"distance": 0})

    def shortest(self) -> int:
        return super().shortest() + 2 * ceil(self.distance / 2)

    def sample(self, draw: np.random.Generator, width: int, form: Form) -> Sample:
        keys, values = self.draw_pairs(draw)
        first = self.pairs + ceil(self.distance / 2)
        asked = 2 * (first + draw.choice(width // 2 - first, self.pairs, replace=False))
        ids, scored = np.full(width, FIRST + 2 * self.symbols), np.zeros(width, bool)
        for places in (2 * np.arange(self.pairs), asked):
            ids[places], ids[places + 1] = keys, values
        scored[asked + 1] = True
        return {"input_ids": ids, "scored": scored}


class MultiQueryRecall(KeysAndValues):
    """A row full of key-value pairs, in which every value is scored but its key's first.

    A model must store and look up at once, and keep all the pairs (Poli et al., 2024).
    """

    def sample(self, draw: np.random.Generator, width: int, form: Form) -> Sample:
        ids, scored = self.stream(draw, width // 2)
        odd = (width % 2, 0)
        ids = np.pad(ids, odd, constant_values=FIRST + 2 * self.symbols)
        return {"input_ids": ids, "scored": np.pad(scored, odd)}

    def stream(self, draw: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of `count` pairs, and which of them are scored."""
        drawn = draw.integers(self.pairs, size=count)
        scored = np.tile([False, True], (count, 1))
        scored[np.unique(drawn, return_index=True)[1]] = False
        return np.stack(self.draw_pairs(draw), 1)[drawn].ravel(), scored.ravel()


class NoisyRecall(MultiQueryRecall):
    """`multi_query_recall` with runs of noise between the pairs, which a state must leave out."""

    noise: Annotated[float, Field(gt=0, le=0.99)] = 0.5
    """The share of the tokens that are noise. It has as many symbols as the keys."""

    def words(self) -> list[str]:
        return [*super().words(), *(f"n{index}" for index in range(self.symbols))]

    def shortest(self) -> int:
        return ceil(super().shortest() / (1 - self.noise))

    def sample(self, draw: np.random.Generator, width: int, form: Form) -> Sample:
        count = round(width * (1 - self.noise)) // 2
        ids = FIRST + 2 * self.symbols + 1 + draw.integers(self.symbols, size=width)
        scored = np.zeros(width, bool)
        starts = np.sort(draw.choice(width - count, count, replace=False)) + np.arange(count)
        places = (starts[:, None] + [0, 1]).ravel()
        ids[places], scored[places] = self.stream(draw, count)
        return {"input_ids": ids, "scored": scored}


class Copy(Probe):
    """Random symbols, to be repeated after a bar or, in `seq2seq`, as the target."""

    forms: ClassVar[tuple[Form, ...]] = ("text", "pairs")

    symbols: _Symbols = 32
    """How many symbols there are to draw from."""

    def words(self) -> list[str]:
        return [*map(str, range(self.symbols)), "|"]

    def shortest(self) -> int:
        return 2

    def sample(self, draw: np.random.Generator, width: int, form: Form) -> Sample:
        count = width - 1 if form == "pairs" else (width - 1) // 2
        symbols = FIRST + draw.integers(self.symbols, size=count)
        if form == "pairs":
            return dict.fromkeys(["input_ids", "target_ids"], np.append(symbols, END))
        bar = [FIRST + self.symbols]
        ids = np.concatenate([bar, symbols, bar, symbols])[-width:]
        return {"input_ids": ids, "scored": np.arange(width) >= width - count}


class SelectiveCopy(Probe):
    """Symbols at random places among blanks, to be repeated in order after a bar."""

    forms: ClassVar[tuple[Form, ...]] = ("text",)

    tokens: PositiveInt = 16
    """How many symbols an example holds."""
    symbols: _Symbols = 16
    """How many symbols there are to draw from."""

    def words(self) -> list[str]:
        return [*map(str, range(self.symbols)), "|", "."]

    def shortest(self) -> int:
        return 2 * self.tokens

    def sample(self, draw: np.random.Generator, width: int, form: Form) -> Sample:
        bar, ids = width - self.tokens - 1, np.full(width, FIRST + self.symbols + 1)
        symbols = FIRST + draw.integers(self.symbols, size=self.tokens)
        ids[np.sort(draw.choice(bar, self.tokens, replace=False))] = symbols
        ids[bar], ids[bar + 1 :] = FIRST + self.symbols, symbols
        return {"input_ids": ids, "scored": np.arange(width) > bar}


class StateTracking(Probe):
    """Permutations, each tagged with the order that all so far leave (Merrill et al., 2024).

    The word `201` moves the items at places 2, 0 and 1 to places 0, 1 and 2.
    """

    forms: ClassVar[tuple[Form, ...]] = ("tags", "classes")

    items: Annotated[int, Field(ge=2, le=6)] = 2
    """How many items are permuted. 2 gives parity; from 5, no fixed depth of attention suffices."""
    moves: Literal["any", "swaps", "rotations"] = "any"
    """Any permutation, only those that move at most two items, or rotations (modular sums)."""

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(_permutations(self.items, "rotations" if self.moves == "rotations" else "any"))

    def words(self) -> list[str]:
        return [*_permutations(self.items, self.moves)]

    def shortest(self) -> int:
        return 3

    def sample(self, draw: np.random.Generator, width: int, form: Form) -> Sample:
        moves, labels = _permutations(self.items, self.moves), self.labels
        drawn = draw.integers(len(moves), size=width if form == "tags" else width - 2)
        orders = accumulate((moves[index] for index in drawn), _permuted)
        tags = np.searchsorted(labels, list(orders))
        if form == "tags":
            return {"input_ids": FIRST + drawn, "labels": tags}
        return {"input_ids": np.r_[START, FIRST + drawn, END], "labels": tags[-1]}


@cache
def _permutations(items: int, moves: str) -> list[str]:
    """In alphabetical order."""
    first = "".join(map(str, range(items)))
    if moves == "rotations":
        return [first[shift:] + first[:shift] for shift in range(items)]
    orders = map("".join, permutations(first))
    return [it for it in orders if moves == "any" or sum(map(str.__ne__, it, first)) <= 2]


@cache
def _permuted(order: str, move: str) -> str:
    return "".join(order[int(place)] for place in move)


_OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "[MAX": max,
    "[MIN": min,
    "[MED": lambda values: int(statistics.median(values)),
    "[SM": lambda values: sum(values) % 10,
}


class Nested(Probe):
    """ListOps: the digit that an expression such as `[MAX 2 [MIN 4 7 ] 0 ]` comes to."""

    forms: ClassVar[tuple[Form, ...]] = ("classes",)

    arguments: Annotated[int, Field(ge=2, le=100)] = 5
    """The most sub-expressions of one operator; fewer make the nesting deeper."""

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple("0123456789")

    def words(self) -> list[str]:
        return [*self.labels, "]", *_OPERATORS]

    def shortest(self) -> int:
        return 6

    def sample(self, draw: np.random.Generator, width: int, form: Form) -> Sample:
        words: list[int] = []
        value = self._write(words, width - 2, random.Random(int(draw.integers(2**63))))
        ids = np.array([START, *(FIRST + word for word in words), END])
        return {"input_ids": ids, "labels": np.array(value)}

    def _write(self, words: list[int], size: int, draw: random.Random) -> int:
        """Appends an expression of exactly `size` words, and gives its value."""
        operator = draw.randrange(len(_OPERATORS))
        words.append(11 + operator)
        inner = size - 2
        cuts = draw.sample(range(1, inner), min(inner, draw.randint(2, self.arguments)) - 1)
        values = []
        for start, end in pairwise([0, *sorted(cuts), inner]):
            if end - start >= 4:  # an operator, two digits and a bracket
                values.append(self._write(words, end - start, draw))
            else:
                digits = draw.choices(range(10), k=end - start)
                values += digits
                words += digits
        words.append(10)
        return list(_OPERATORS.values())[operator](values)
