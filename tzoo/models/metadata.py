"""What a model carries beside its options and weights."""

from dataclasses import dataclass, field, fields
from typing import Any

from tzoo.data.history import SeenData
from tzoo.data.layout import Layout
from tzoo.data.preprocess import Preprocess
from tzoo.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class SpecialIds:
    """The ids that generation needs. A seq2seq decoder begins with `start`."""

    pad: int | None = None
    start: int | None = None
    end: int | None = None


@dataclass(frozen=True)
class Origin:
    """The Hugging Face architecture that a model's weights began in."""

    model_type: str
    heads: dict[str, dict[str, Any]]
    """The options of each Hugging Face head, so that a new head matches the architecture's."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Keys of its config.json that change no output here, kept for the export."""


@dataclass(frozen=True)
class TrainingData:
    """Hashes of whole files and splits, for training data of which `SeenData` knows no rows."""

    sources: tuple[str, ...]
    """Hashes of each name, path and file that the training examples were read from."""
    splits: dict[str, str]
    """A hash of each split's content."""


@dataclass(eq=False, repr=False)
class Metadata:
    """The attributes that are saved and loaded with a model. Every model has them as its own."""

    tokenizer: Tokenizer | None = None
    target_tokenizer: Tokenizer | None = None
    preprocess: Preprocess | None = None
    labels: tuple[str, ...] | None = None
    special: SpecialIds = field(default_factory=SpecialIds)
    generation: dict[str, Any] = field(default_factory=dict)
    """Defaults for the options of `generate`."""
    origin: Origin | None = None
    task: dict[str, Any] | None = None
    trained_length: int | None = None
    """The tokens in a row that its training was limited to, if it was."""
    longest_target: int | None = None
    """The most tokens in a target or an answer that it was trained to write."""
    prefix: str = ""
    """What a seq2seq model reads before each source, such as `summarize:`."""
    answering: dict[str, Any] = field(default_factory=dict)
    """How a `span` head finds answers: `overlap`, `max_answer_length` and `unanswerable`."""
    history: SeenData = field(default_factory=SeenData)
    """Hashes of the inputs of all its runs, and of its teachers'."""
    training_splits: tuple[str, ...] = ()
    """The fingerprint of each of its runs' training splits, in order."""
    trained_on: TrainingData | None = None
    layouts: tuple[Layout, ...] = ()
    """Where its training tables held the inputs: one, or one for each set of a mix."""
    data_options: dict[str, Any] = field(default_factory=dict)
    """The type of its training data and how those files were read, such as their columns."""
    target_scale: tuple[float, float] | None = None
    """The mean and deviation that turn a regression head's output into the data's units."""

    def adopt(self, other: "Metadata") -> None:
        """Takes every one of these attributes from `other`."""
        for attribute in fields(Metadata):
            setattr(self, attribute.name, getattr(other, attribute.name))
