"""The tokenizers that can be fitted on training text."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, ClassVar

import numpy as np
import tokenizers
from pydantic import Field, PositiveInt
from tokenizers import decoders, models, pre_tokenizers, trainers

from tzoo.core.errors import TzooError
from tzoo.core.options import Part
from tzoo.data.tokenizer import Tokenizer
from tzoo.data.vocabulary import byte_symbols, code_points

Texts = Callable[[], Iterable[str]]
"""Reads some text afresh at each call, so that it need never be held whole."""

_TOKENS = {"pad": "[PAD]", "start": "[START]", "end": "[END]", "unknown": "[UNK]", "mask": "[MASK]"}
ROLES = {**_TOKENS, "cls": _TOKENS["start"], "sep": _TOKENS["end"]}


class TokenizerType(Part, ABC):
    """A way to make a tokenizer."""

    kind: ClassVar[str] = "tokenizer"
    learns: ClassVar[bool] = True
    """It needs training text."""

    def fit(self, texts: Texts, special_tokens: Sequence[str] = ()) -> Tokenizer:
        """A tokenizer with no frame, whose first ids are the special tokens."""
        specials = list(dict.fromkeys([*_TOKENS.values(), *special_tokens]))
        backend = self.backend(texts, specials)
        backend.add_special_tokens(specials)
        return Tokenizer(backend, ROLES, self.dump())

    @abstractmethod
    def backend(self, texts: Texts, specials: list[str]) -> tokenizers.Tokenizer: ...


class Char(TokenizerType):
    """One token for each character of the training text; any other is unknown."""

    def backend(self, texts: Texts, specials: list[str]) -> tokenizers.Tokenizer:
        seen = np.zeros(sys.maxunicode + 1, bool)
        for text in texts():
            seen[code_points(text)] = True
        backend = _unmerged([*specials, *map(chr, np.flatnonzero(seen))])
        backend.decoder = decoders.Fuse()
        return backend


class Byte(TokenizerType):
    """One token for each byte of UTF-8."""

    learns: ClassVar[bool] = False

    def backend(self, texts: Texts, specials: list[str]) -> tokenizers.Tokenizer:
        return _on_bytes(_unmerged([*specials, *byte_symbols()]), split_words=False)


class Bpe(TokenizerType):
    """Byte-level byte-pair encoding, which can spell any text (Sennrich et al., 2016)."""

    vocab_size: Annotated[int, Field(gt=256, le=2**22)] = 8192
    """The most tokens, with the 256 bytes and the special ones. A small text gives fewer."""
    sample: PositiveInt = 20_000_000
    """About how many characters to learn from, drawn evenly from the training text."""

    def backend(self, texts: Texts, specials: list[str]) -> tokenizers.Tokenizer:
        if self.vocab_size < (least := 256 + len(specials)):
            raise TzooError(
                f"data.tokenizer.vocab_size: the bytes and special tokens alone take {least} ids. "
                "Raise it to at least that."
            )
        trainer = trainers.BpeTrainer(
            vocab_size=self.vocab_size,
            min_frequency=2,
            special_tokens=specials,
            initial_alphabet=byte_symbols(),
            show_progress=False,
        )
        backend = _on_bytes(tokenizers.Tokenizer(models.BPE()), split_words=True)
        backend.train_from_iterator(self._sampled(texts), trainer)
        return backend

    def _sampled(self, texts: Texts) -> Iterator[str]:
        share = self.sample / max(1, sum(map(len, texts())))
        seen = taken = 0
        for text in texts():
            if taken <= seen * share:
                taken += len(text)
                yield text
            seen += len(text)


def _unmerged(tokens: list[str]) -> tokenizers.Tokenizer:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token=ROLES["unknown"]))


def _on_bytes(backend: tokenizers.Tokenizer, split_words: bool) -> tokenizers.Tokenizer:
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split_words)
    backend.decoder = decoders.ByteLevel()
    return backend
