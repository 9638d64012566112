"""What every kind of data gives to tasks and to the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.core.notices import Notice
from tzoo.core.options import Options, Part
from tzoo.data.cache import key_of
from tzoo.data.history import SeenData
from tzoo.data.layout import Layout
from tzoo.data.preprocess import Preprocess
from tzoo.data.tokenizer import Tokenizer

IGNORED = -100
"""A label that no loss or metric counts."""

LONGEST = 8192
"""The most tokens of one example that are read unless `data.length` asks for more."""

_NO_OUTLIER = 1024
"""An example of up to this many tokens is never cut for being longer than the others."""

Length = Annotated[int, Field(gt=0, le=2**20)]

OWN_SEED_BITS = 43
"""The low bits of a row's 63-bit seed. In training, the higher bits are fixed for an epoch."""

Batch = dict[str, Tensor]
"""Tensors with one row per example, padded on the right."""

Form = Literal[
    "text", "pairs", "classes", "label_sets", "numbers", "tags", "spans", "captions", "images"
]
"""What a task wants of each example, and so the keys of a batch.

- `text`: `input_ids`; `attention_mask` if padded; `segment_ids` (from 1, 0 on padding) if packed;
  `scored` (bool) if only some tokens are to be predicted.
- `pairs`: `input_ids`, `attention_mask` and `target_ids`, which end with the end token and are
  padded with `IGNORED`.
- `classes`, `numbers`: `labels` of shape (batch,), with `pixel_values`, or with `input_ids`,
  `attention_mask` and, for sentence pairs, `token_type_ids`. Linked passages have `segment_ids`
  and `edges`, of shape (batch, passages, passages).
- `label_sets`: the same, with `labels` of shape (batch, classes), as 0.0 and 1.0.
- `tags`: `input_ids`, `attention_mask` and `labels` per token, `IGNORED` off a word's first piece.
- `spans`: for each window, a sentence pair's keys, `candidates` (bool: the passage and the first
  token) and `labels` of shape (windows, 2): the answer's first and last token, or 0 for none.
- `captions`: `pixel_values`, `input_ids` and `attention_mask`, with `image_ids` and `caption_ids`,
  which are equal within a split where the images or the captions are.
- `images`: `pixel_values` alone.
"""

Use = Form | Literal["next_tokens"]
"""A form, or `text` for a task that predicts each next token."""

_TASKS: dict[Use, str] = {
    "classes": "classification",
    "label_sets": "multi_label",
    "numbers": "regression",
    "tags": "token_classification",
    "spans": "question_answering",
    "pairs": "seq2seq",
    "next_tokens": "causal_lm",
    "text": "language modelling",
    "captions": "contrastive",
    "images": "masked_image",
}


class ReadBy:
    """Marks an option that only some tasks read: `Annotated[str, ReadBy("numbers")]`."""

    def __init__(self, *uses: Use) -> None:
        self.uses = uses


@dataclass(frozen=True)
class Needs:
    """What the task and the model ask of the data."""

    form: Form
    shifted: bool = False
    """Each token predicts the next, so rows of running text hold `length + 1` tokens."""
    summarized: bool = False
    """Texts get the tokenizer's special tokens (CLS first), for a head that reads the first."""
    special_tokens: tuple[str, ...] = ()
    """Tokens that a new tokenizer must hold besides the usual ones, such as T5's sentinels."""
    max_length: int | None = None
    """The longest input that the model takes."""
    usual_length: int | None = None
    """Replaces a data set's default length: that of the model to be evaluated."""
    memory: int = 0
    """Tokens before a held-out window that the model reads, unscored, to fill its memory."""
    overlap: int | None = None
    """For `spans`: the tokens that neighbouring windows of a passage share, if not the default."""
    prefix: str | None = None
    """For `pairs`: what the task puts before each source."""
    usual_prefix: str = ""
    """Otherwise the trained model's own, unless the data has its own prefixes."""
    hops: bool = False
    """The model follows edges between passages."""
    packs: bool = True
    """Separate training examples may share a row of a batch."""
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
    history: SeenData = field(default_factory=SeenData)
    """What the model, its earlier runs and its teacher have been trained on."""
    trains: bool = True
    """False where a trained model is only evaluated."""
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

    def length_for(self, given: int | None, sizes: np.ndarray) -> int:
        """The tokens to keep of examples that have `sizes`: by default all that the model takes.

        One huge row must not decide the memory of a run, so it is cut to twice the usual size.
        """
        if given or self.usual_length or self.format == 1:
            return self.length(given)
        usual = int(np.quantile(sizes, 0.99, method="lower"))
        return min(max(2 * usual, _NO_OUTLIER), LONGEST, self.max_length or LONGEST)


ImageTransform = Callable[[np.ndarray, Tensor], Tensor]
"""Given their seeds, augments and normalizes a batch of uint8 images on their device."""


class Split(ABC):
    """Examples by index."""

    lengths: np.ndarray | None = None
    """Tokens in each example, where they differ, for batching by length."""
    width: int | None = None
    """Tokens in every example, where they do not differ."""

    @property
    def is_slow(self) -> bool:
        """Whether a batch may take longer to make than to train on, as images are decoded."""
        return False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, rows: np.ndarray, seeds: np.ndarray) -> Batch:
        """The examples at `rows`.

        Whatever is random about an example (its offset in a text, its augmentation) comes from its
        own seed, so it is the same however a batch is split over devices.
        """

    def local_order(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray | None:
        """If `rows` are costly to read in just any order: a random one that is not, by place."""
        return None

    def notices(self, name: str) -> list[Notice]:
        """What has come to light while its batches were read."""
        return []

    def as_bytes(self) -> "tuple[Split, ImageTransform] | None":
        """The split with `pixel_values` left as uint8, and what makes them those of `batch`."""
        return None

    def references(self, rows: np.ndarray) -> list[str]:
        """For `pairs`: the targets as written, untruncated, to score generated text against."""
        raise NotImplementedError

    def alike(self, rows: np.ndarray) -> list[list[int]]:
        """For `pairs`: the rows that hold each one's references, if its source has several."""
        return [[row] for row in rows.tolist()]

    def batch_rows(self, rows: np.ndarray) -> list[int]:
        """How many rows of a batch each example takes: several where it is read in windows."""
        return [1] * len(rows)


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
    written: dict[str, list[tuple[str, tuple[str, ...]]]] = field(default_factory=dict)
    """For held-out splits, each example's place in its file and its texts, where they are known."""
    longest_target: int | None = None
    """The most tokens in a training target or answer, its end token included."""
    prefix: str = ""
    """What was put before each source."""
    length_is_free: bool = False
    """No limit was asked for: `length` is only what the longest example needs."""
    earlier: SeenData = field(default_factory=SeenData)
    """What the model had been trained on when the splits were drawn."""
    learnt: SeenData = field(default_factory=SeenData)
    """The hashes that training on this data adds to the model's history."""
    repeats: int = 0
    """How many of the model's earlier runs had this same training split."""

    @classmethod
    def within(
        cls,
        splits: dict[str, Split],
        fingerprints: dict[str, str],
        needs: Needs,
        length: int | None,
    ) -> Self:
        """Builds the data for separate examples, whose `length` option is usually unset."""
        if length or needs.usual_length or needs.format == 1:
            return cls(splits, fingerprints, needs.length(length))
        return cls(splits, fingerprints, length_is_free=True)

    def reach(self, longest: int) -> None:
        """Raises `length` to `longest`, if no limit was asked for."""
        if self.length_is_free:
            self.length = max(self.length or 1, longest)

    def count(self, split: str, **amounts: int) -> None:
        for name, amount in amounts.items():
            self.counts[f"{split}/{name}"] = self.counts.get(f"{split}/{name}", 0) + amount

    @property
    def fingerprint(self) -> str:
        """A hash of all the content."""
        return key_of(self.fingerprints)


class DataOptions(Options):
    """Options that raise if they are set but unused. Defaults pass, as stored configs list all."""

    def refuse_unread(self, needs: Needs) -> None:
        """Refuses each option that is set although its `ReadBy` leaves this task out."""
        uses = {needs.form, "next_tokens"} if needs.shifted else {needs.form}
        for key, option in type(self).model_fields.items():
            for mark in option.metadata:
                if isinstance(mark, ReadBy) and uses.isdisjoint(mark.uses):
                    tasks = ", ".join(_TASKS[use] for use in mark.uses)
                    self.refuse_set(needs, (key,), f"it is for {tasks}")

    def refuse_set(self, needs: Needs, keys: Iterable[str], reason: str) -> None:
        """Refuses any of `keys` that is set. Format 1 let such options pass."""
        for key in keys if needs.format > 1 else ():
            if getattr(self, key) not in (None, type(self).model_fields[key].default):
                raise TzooError(f"data.{key}: would have no effect here, as {reason}. Remove it.")


class DataSource(DataOptions, Part, ABC):
    """Where examples come from."""

    kind: ClassVar[str] = "data"
    forms: ClassVar[tuple[Form, ...]]
    """The forms that it can give."""
    images: ClassVar[bool] = False

    @abstractmethod
    def prepare(self, needs: Needs) -> Data:
        """Reads, splits and encodes the data. Safe to call from several processes at once."""

    @classmethod
    def with_run_defaults(cls, run: Mapping[str, Any]) -> Mapping[str, Any]:
        """A run's document as written, with what suits this type of data where it is silent."""
        return run

    def reason_to_learn_whole(self) -> str | None:
        """Why fine-tuning should hold nothing out, if so. Asked only where no score is needed."""
        return None

    def fine_tuning_steps(self, steps_per_epoch: Callable[[], int]) -> int | None:
        """The budget of fine-tuning where the run gives none. None keeps the usual one."""
        return None
