"""One tokenizer class for characters, bytes, BPE and Hugging Face checkpoints."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import tokenizers
from pydantic import Field, PositiveInt
from tokenizers import pre_tokenizers
from tokenizers.processors import TemplateProcessing

from tzoo.core.errors import TzooError
from tzoo.core.options import Options, parse
from tzoo.core.storage import read_json, replacing, write_json
from tzoo.data import vocabulary
from tzoo.data.frame import Frame

FORMAT = 2
ROLE_KEYS = {
    **{role: f"{role}_token" for role in ("pad", "mask", "cls", "sep")},
    **{"start": "bos_token", "end": "eos_token", "unknown": "unk_token"},
}
"""The name that `transformers` and chat templates have for the token of each role."""
_CLEAN_UP = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class TokenizerConfig(Options):
    """What a checkpoint's tokenizer_config.json adds. The defaults are a fitted tokenizer's."""

    split_special_tokens: bool = True
    """Text that spells a special token stays text."""
    clean_up_tokenization_spaces: bool = False
    """Decoding drops the space before punctuation and English contractions."""
    model_max_length: PositiveInt | None = None
    """The longest text that the model was made for."""
    truncation_side: Literal["right", "left"] = "right"
    padding_side: Literal["right", "left"] = "right"
    """For exports only: no result here depends on padding."""
    extras: dict[str, Any] = Field(default_factory=dict)
    """Keys that change no id of a plain text, such as `chat_template`. An export has them too."""


def _role_id(role: str) -> Any:
    return property(lambda self: self.id_of(self.roles[role]) if role in self.roles else None)


class Tokenizer:
    """Text to ids and back.

    `roles` maps any of pad, start, end, unknown, mask, cls and sep to its token. `recipe` holds
    the options that it was fitted with, unless it came from elsewhere. `unamended` is the JSON of
    a checkpoint's backend as its files give it, if `transformers` builds another from them.
    """

    pad_id = _role_id("pad")
    start_id = _role_id("start")
    end_id = _role_id("end")
    mask_id = _role_id("mask")
    cls_id = _role_id("cls")
    sep_id = _role_id("sep")

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        roles: Mapping[str, str],
        recipe: dict[str, Any] | None = None,
        config: TokenizerConfig | None = None,
        unamended: str | None = None,
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.config = config or TokenizerConfig()
        backend.encode_special_tokens = self.config.split_special_tokens
        self.backend, self._unamended = backend, unamended
        self.roles, self.recipe = dict(roles), recipe

    def __reduce__(self) -> tuple[Any, ...]:
        # The backend's pickle drops our settings.
        return type(self), (self.backend, self.roles, self.recipe, self.config, self._unamended)

    @property
    def reads_special(self) -> bool:
        """Whether text that spells a special token gets that token's id."""
        return not self.config.split_special_tokens

    @property
    def strips(self) -> bool:
        """Whether the spaces around a text to label are dropped, as a table's are in training.

        A checkpoint's tokenizer is given them, as in `transformers`.
        """
        return not self.reads_special

    @cached_property
    def unknown_id(self) -> int | None:
        """The id of text that the vocabulary cannot spell."""
        token = self.roles.get("unknown")
        # GPT-2 spells everything, and gives this role to the token between its documents.
        spells_all = getattr(self.backend.model, "unk_token", token) is None
        if token is None or (self.reads_special and (spells_all or token == self.roles.get("end"))):
            return None
        return self.id_of(token)

    def as_format_1(self) -> Self:
        """Drops `config`, which gives the ids and the fingerprint that runs of format 1 had."""
        if self.config == TokenizerConfig() and not self._unamended:
            return self
        backend = tokenizers.Tokenizer.from_str(self._unamended or self.backend.to_str())
        return type(self)(backend, self.roles, self.recipe)

    def reading_special(self) -> Self:
        """Returns a tokenizer that encodes special tokens written in text as their ids."""
        if self.reads_special:
            return self
        config = self.config.changed({"split_special_tokens": False})
        return type(self)(self.new_backend(), self.roles, self.recipe, config)

    def new_backend(self) -> tokenizers.Tokenizer:
        """A copy of the backend, which may be changed."""
        return tokenizers.Tokenizer.from_str(self.backend.to_str())

    def encode(self, text: str, pair: str | None = None, framed: bool = True) -> list[int]:
        """The ids of a text, if `framed` with the special tokens that its model expects."""
        return self._reader.encode(text, pair, add_special_tokens=framed).ids

    def encoding(self, text: str) -> tokenizers.Encoding:
        """The unframed ids of a text, with each one's place and word."""
        return self._reader.encode(text, add_special_tokens=False)

    def unknown_in(self, text: str) -> list[str]:
        """The stretches of a text that the vocabulary cannot spell, each once."""
        found = self.encoding(text)
        spans = zip(found.ids, found.offsets, strict=True)
        parts = (text[a:b].strip() or text[a:b] for i, (a, b) in spans if i == self.unknown_id)
        return [part for part in dict.fromkeys(parts) if part != self.roles["unknown"]]

    def encode_many(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The unframed ids of all texts end to end, and how many belong to each."""
        if (table := self._symbol_table) is None:
            encodings = self._reader.encode_batch_fast(list(texts), add_special_tokens=False)
            ids = np.fromiter(chain.from_iterable(each.ids for each in encodings), np.int32)
            return ids, np.fromiter(map(len, encodings), np.int64)
        if len(table) == 256:
            raw = [text.encode() for text in texts]
            return table[np.frombuffer(b"".join(raw), np.uint8)], np.fromiter(map(len, raw), int)
        return table[vocabulary.code_points("".join(texts))], np.fromiter(map(len, texts), np.int64)

    def encode_words(self, words: Sequence[str]) -> tuple[list[int], list[int | None]]:
        """The framed ids of the words joined by spaces, and the index of each one's first piece."""
        encoding = self._reader.encode(" ".join(words))
        starts = np.cumsum([0, *(len(word) + 1 for word in words)])
        firsts: list[int | None] = [None] * len(words)
        for index, (begin, end) in reversed(list(enumerate(encoding.offsets))):
            word = int(starts.searchsorted(end - 1, "right")) - 1
            # A piece that is only the space before a word belongs to no word.
            if begin < end < starts[word + 1]:
                firsts[word] = index
        return encoding.ids, firsts

    def decode(self, ids: Iterable[int], skip_special: bool = True) -> str:
        plain = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        return self.cleaned(self.backend.decode(plain, skip_special_tokens=skip_special))

    def cleaned(self, text: str) -> str:
        """Decoded text without the spaces that the checkpoint asks to drop."""
        if self.config.clean_up_tokenization_spaces:
            for spaced in _CLEAN_UP:
                text = text.replace(spaced, spaced.strip())
        return text

    def id_of(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    @cached_property
    def vocab_size(self) -> int:
        return vocabulary.size(self.backend)

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = self.backend.get_added_tokens_decoder()
        named = set(self.roles.values()) | {each.content for each in added.values() if each.special}
        return frozenset(index for token in named if (index := self.id_of(token)) is not None)

    @cached_property
    def pieces(self) -> list[bytes]:
        """The UTF-8 that each id adds to a text; none for special tokens."""
        return vocabulary.pieces(self.backend, self._spec, self.special_ids)

    @cached_property
    def joins_spaces(self) -> bool:
        """Whether a word's token holds the space before it, which a mask then hides too."""
        return any(token[:1] in "Ġ▁" and len(token) > 1 for token in self.backend.get_vocab())

    @cached_property
    def drops_first_space(self) -> bool:
        """Whether words begin with a space that is not shown at the start of a text, as in T5."""
        words = (i for i, piece in enumerate(self.pieces) if re.fullmatch(rb" \w+", piece))
        return any(not self.decode([word]).startswith(" ") for word in islice(words, 1))

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """How many bytes of UTF-8 each id stands for; none for special tokens."""
        by_symbol = self._symbol_table is not None
        return vocabulary.token_bytes(self.backend, self._spec, self.special_ids, by_symbol)

    @cached_property
    def fingerprint(self) -> str:
        # Only what changes ids, and only where it is set, so that stored fingerprints hold.
        settings = self.config.model_dump(
            include={"split_special_tokens", "truncation_side"}, exclude_defaults=True
        )
        content = json.dumps([self._spec, self.roles, *settings.items()], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def frame(self, paired: bool = False) -> Frame:
        """What `encode` adds to one text, or to two."""
        sample = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": self.vocab_size}, "a"))
        sample.post_processor = self.backend.post_processor
        encoding = sample.encode("a", "a" if paired else None)
        ids = tuple(encoding.ids)
        first = ids.index(self.vocab_size)
        last = ids.index(self.vocab_size, first + 1) if paired else first
        parts = ids[:first], ids[first + 1 : last], ids[last + 1 :]
        return Frame(*parts, encoding.type_ids[last], self.config.truncation_side == "left")

    def reframed(self, before: str | None, after: str | None) -> Self:
        """A copy that puts the token of the role `before` first, and `after` behind each text."""
        first, last = ([self.roles[role]] if role else [] for role in (before, after))
        backend = self.new_backend()
        backend.post_processor = TemplateProcessing(
            single=[*first, "$A", *last],
            pair=[*first, "$A", *last, "$B:1", *(f"{token}:1" for token in last)],
            special_tokens=[(token, self.id_of(token)) for token in {*first, *last}],
        )
        return type(self)(backend, self.roles, self.recipe, self.config)

    def save(self, folder: Path, name: str = "tokenizer") -> None:
        """Writes `name.json` in Hugging Face's format, and the roles and config beside it."""
        with replacing(Path(folder, f"{name}.json")) as draft:
            draft.write_text(self.backend.to_str(), encoding="utf-8")
        about = {"roles": self.roles, "recipe": self.recipe, "config": self.config.dump()}
        write_json(Path(folder, f"{name}_roles.json"), about, FORMAT)

    @classmethod
    def load(cls, folder: Path, name: str = "tokenizer") -> Self:
        about = read_json(Path(folder, f"{name}_roles.json"), FORMAT)
        path = Path(folder, f"{name}.json")
        config = parse(TokenizerConfig, about.get("config", {}), Path(folder, f"{name}_roles.json"))
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
            return cls(backend, about["roles"], about.get("recipe"), config)
        except Exception as error:  # the library raises nothing narrower
            raise TzooError(f"{path}: cannot be read ({error}). Restore it from a copy.") from None

    @property
    def _spec(self) -> dict[str, Any]:
        return json.loads(self.backend.to_str())

    @cached_property
    def _reader(self) -> tokenizers.Tokenizer:
        """The backend for encoding. A Unigram model like T5's is made to split special tokens."""
        unigram = isinstance(self.backend.model, tokenizers.models.Unigram)
        if self.reads_special or not (unigram and self.roles):
            return self.backend
        reader = self.new_backend()
        reader.encode_special_tokens = True
        heads = "|".join(f"{re.escape(t[0])}(?={re.escape(t[1:])})" for t in self.roles.values())
        cut = pre_tokenizers.Split(tokenizers.Regex(heads), "merged_with_previous")
        own = [] if reader.pre_tokenizer is None else [reader.pre_tokenizer]
        reader.pre_tokenizer = pre_tokenizers.Sequence([*own, cut])
        return reader

    @cached_property
    def _symbol_table(self) -> np.ndarray | None:
        """The id of each byte or code point, where nothing merges: far faster than the backend."""
        return None if self.reads_special else vocabulary.symbol_table(self._spec, self.unknown_id)
