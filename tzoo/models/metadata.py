"""What a model carries beside its options and weights."""

from dataclasses import dataclass, field, fields
from typing import Any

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
    """Each head's options there, so that a new head is one that the architecture has."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Keys of its config.json that change no output here, kept for the export."""


@dataclass(frozen=True)
class TrainingData:
    """Hashes by which the data that a model learnt from is known again."""

    sources: tuple[str, ...]
    """Of each name, path and file that the training examples were read from."""
    splits: dict[str, str]
    """Of each split's content."""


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
    """The most tokens that training gave it in a row."""
    trained_on: TrainingData | None = None
    layouts: tuple[Layout, ...] = ()
    """Where its training tables held the inputs: one, or one for each set of a mix."""
    target_scale: tuple[float, float] | None = None
    """The mean and deviation that turn a regression head's output into the data's units."""

    def adopt(self, other: "Metadata") -> None:
        """Takes every one of these attributes from `other`."""
        for attribute in fields(Metadata):
            setattr(self, attribute.name, getattr(other, attribute.name))
