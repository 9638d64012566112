"""What every kind of data gives to tasks and to the trainer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.core.notices import Notice
from tzoo.core.options import Part
from tzoo.data.cache import key_of
from tzoo.data.layout import Layout
from tzoo.data.preprocess import Preprocess
from tzoo.data.tokenizer import Tokenizer

IGNORED = -100
"""A label that no loss or metric counts."""

LONGEST = 8192
"""The most tokens of one example that are read unless `data.length` asks for more."""

OWN_SEED_BITS = 43
"""A row's seed has 63 bits. In training, those above this many are the same throughout an epoch."""

Batch = dict[str, Tensor]
"""Tensors with one row per example, padded on the right."""

Form = Literal["text", "pairs", "classes", "numbers", "tags", "captions"]
"""What a task wants of each example, and so the keys of a batch.

- `text`: `input_ids`; `attention_mask` if padded; `segment_ids` (from 1, 0 on padding) if packed;
  `scored` (bool) if only some tokens are to be predicted.
- `pairs`: `input_ids`, `attention_mask` and `target_ids`, which end with the end token and are
  padded with `IGNORED`.
- `classes`, `numbers`: `labels` of shape (batch,), with `pixel_values`, or with `input_ids`,
  `attention_mask` and, for sentence pairs, `token_type_ids`. Linked passages have `segment_ids`
  and `edges`, of shape (batch, passages, passages).
- `tags`: `input_ids`, `attention_mask` and `labels` per token, `IGNORED` off a word's first piece.
- `captions`: `pixel_values`, `input_ids` and `attention_mask`, with `image_ids` and `caption_ids`,
  which are equal within a split where the images or the captions are.
"""


@dataclass(frozen=True)
class Needs:
    """What the task and the model ask of the data."""

    form: Form
    shifted: bool = False
    """Each token predicts the next, so rows of running text hold `length + 1` tokens."""
    summarized: bool = False
    """Sentences get the tokenizer's frame (CLS first), for a head that reads the first token."""
    special_tokens: tuple[str, ...] = ()
    """Tokens that a new tokenizer must hold besides the usual ones, such as T5's sentinels."""
    max_length: int | None = None
    """The longest input that the model takes."""
    usual_length: int | None = None
    """Replaces a data set's default length: that of the model to be evaluated."""
    memory: int = 0
    """Tokens before a held-out window that the model reads, unscored, to fill its memory."""
    hops: bool = False
    """The model follows edges between passages."""
    open_labels: bool = False
    """The model scores any label, so held-out splits may hold classes of their own."""
    image_size: int | None = None
    channels: int | None = None
    """With `image_size`, what the model's options ask of images, if anything."""
    # A trained model brings these along; they are then used as they are instead of fitted.
    tokenizer: Tokenizer | None = None
    target_tokenizer: Tokenizer | None = None
    preprocess: Preprocess | None = None
    labels: tuple[str, ...] | None = None
    format: int = 2
    """The run's format. Format 1 keeps the splits, lengths and token ids of release 0.1."""

    def require_hops(self) -> None:
        if not self.hops:
            raise TzooError(
                "data: holds linked passages, which only extra-hop attention follows. "
                "Use an encoder and set model.hops, as in model.hops=2."
            )

    def length(self, given: int | None, default: int = 256) -> int:
        """The `length` option of a data set, or its default, within the model's limit."""
        if given and self.max_length and given > self.max_length:
            raise TzooError(
                f"data.length: {given} is more than the model's max_length, {self.max_length}. "
                "Lower the first or raise the second."
            )
        default = self.usual_length or default
        return given or min(default, self.max_length or default)


class Split(ABC):
    """Examples by index."""

    lengths: np.ndarray | None = None
    """Tokens in each example, where they differ, for batching by length."""
    width: int | None = None
    """Tokens in every example, where they do not differ."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, rows: np.ndarray, seeds: np.ndarray) -> Batch:
        """The examples at `rows`.

        Whatever is random about an example (its offset in a text, its augmentation) comes from its
        own seed, so it is the same however a batch is split over devices.
        """

    def references(self, rows: np.ndarray) -> list[str]:
        """For `pairs`: the targets as written, untruncated, to score generated text against."""
        raise NotImplementedError


@dataclass
class Data:
    """Prepared splits, with everything that was fitted on the training split."""

    splits: dict[str, Split]
    """Of `train`, `val` and `test`, those that exist."""
    fingerprints: dict[str, str]
    """A hash of each split's content, whatever the tokenizer, length or image size."""
    length: int | None = None
    """The most tokens that the model is given in a row."""
    tokenizer: Tokenizer | None = None
    target_tokenizer: Tokenizer | None = None
    """Set only where targets have a vocabulary of their own."""
    preprocess: Preprocess | None = None
    labels: tuple[str, ...] | None = None
    token_types: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    """What the result reports about the data, such as `val/truncated`."""
    notices: list[Notice] = field(default_factory=list)
    """What is cut, unknown or overlapping, to be shown beside every score."""
    layouts: tuple[Layout, ...] = ()
    """Where the tables that it was read from hold the inputs."""
    longest_target: int | None = None
    """The most tokens in a training target or answer, its end token included."""

    @property
    def fingerprint(self) -> str:
        """A hash of all the content."""
        return key_of(self.fingerprints)


class DataSource(Part, ABC):
    """Where examples come from."""

    kind: ClassVar[str] = "data"
    forms: ClassVar[tuple[Form, ...]]
    """The forms that it can give."""
    images: ClassVar[bool] = False

    @abstractmethod
    def prepare(self, needs: Needs) -> Data:
        """Reads, splits and encodes the data. Safe to call from several processes at once."""
