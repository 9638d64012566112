"""Images with the texts that describe them."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np
import torch
from pydantic import AfterValidator, Field, model_validator

from tzoo.core.errors import OptionError, TzooError
from tzoo.core.notices import Notice
from tzoo.core.options import Choice
from tzoo.data.base import Batch, Data, DataSource, Form, ImageTransform, Length, Needs, Split
from tzoo.data.cache import key_of
from tzoo.data.corpus import Stream, settle, tokenize, tokenizer_with_cls
from tzoo.data.holdout import files_by_split
from tzoo.data.images import ImageFile, ImageFiles, digests_of, image_in, store_of, tables_in
from tzoo.data.pictures import Pictures, PictureSource
from tzoo.data.rows import Row
from tzoo.data.sentences import EncodedTexts
from tzoo.data.tokenizer_types import TokenizerType

GAP = "{}"
PROMPT = "a photo of a {}"
_OF_PICTURES = ("preprocess", "counts", "notices", "layouts", "earlier", "learnt")


def with_gap(template: str) -> str:
    if GAP not in template:
        raise ValueError(f"'{template}' has no place for the name. Put {GAP} there")
    return template


Template = Annotated[str, AfterValidator(with_gap)]


class Pairing(NamedTuple):
    """The examples of a split."""

    captions: list[str]
    """The distinct captions."""
    image: np.ndarray
    """Each example's row among the pictures."""
    choices: np.ndarray
    """(examples, n): its captions, of which its seed picks one."""


class Captioned(Split):
    """Image-caption pairs. `lengths` is unset, as batching by length would bias the negatives."""

    def __init__(self, pictures: Split, pairing: Pairing, texts: EncodedTexts, pad: int) -> None:
        self.pictures, self.pairing, self.texts, self.pad = pictures, pairing, texts, pad

    def __len__(self) -> int:
        return len(self.pairing.image)

    def as_bytes(self) -> tuple[Split, ImageTransform] | None:
        if not (found := self.pictures.as_bytes()):
            return None
        pictures, transform = found
        return Captioned(pictures, self.pairing, self.texts, self.pad), transform

    @property
    def is_slow(self) -> bool:
        return self.pictures.is_slow

    def local_order(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray | None:
        return self.pictures.local_order(self.pairing.image[rows], random)

    def notices(self, name: str) -> list[Notice]:
        return self.pictures.notices(name)

    def batch(self, rows: np.ndarray, seeds: np.ndarray) -> Batch:
        _, image, choices = self.pairing
        captions = choices[rows, np.asarray(seeds) % choices.shape[1]]
        return self.texts.batch(captions, self.pad) | {
            "pixel_values": self.pictures.batch(image[rows], seeds)["pixel_values"],
            "image_ids": torch.from_numpy(image[rows]),
            "caption_ids": torch.from_numpy(captions),
        }


class CaptionSource(DataSource):
    forms: ClassVar[tuple[Form, ...]] = ("captions",)
    images: ClassVar[bool] = True

    tokenizer: Annotated[TokenizerType, Choice("tokenizer")] | None = None
    """Fitted on the training captions. Unset, a trained model's own, or else `bpe`."""
    length: Length | None = None
    """Longer captions are cut to this many tokens. Unset, they are read whole if the model can."""

    def paired(self, pictures: Data, pairings: dict[str, Pairing], needs: Needs) -> Data:
        kind = settle(self.tokenizer, "bpe", needs)
        streams = {name: Stream.of(pairing.captions) for name, pairing in pairings.items()}
        tokenizer = tokenizer_with_cls(
            kind, needs, [streams["train"]] if "train" in streams else []
        )
        data = replace(
            Data.within({}, {}, needs, self.length),
            tokenizer=tokenizer,
            **{key: getattr(pictures, key) for key in _OF_PICTURES},
        )
        for name, pairing in pairings.items():
            corpus = tokenize(streams[name], tokenizer)
            texts = EncodedTexts([corpus], tokenizer.frame(), self.length, needs)
            split = Captioned(pictures.splits[name], pairing, texts, tokenizer.pad_id or 0)
            data.splits[name] = split
            data.fingerprints[name] = key_of(pictures.fingerprints[name], pairing.captions)
            data.counts[f"{name}/examples"] = len(split)
            data.count(name, images=len(split.pictures), captions=len(pairing.captions))
            texts.record(data, name, "captions")
        return data


class CaptionTable(CaptionSource, ImageFiles):
    """Tables or shards of images with captions. An image's captions stay in one split."""

    caption: str = "caption"
    """The column of the caption, or of a list of captions."""

    def prepare(self, needs: Needs) -> Data:
        files = files_by_split(self.files(), needs)
        files = {name: tables_in([*map(str, each)]) or each for name, each in files.items()}
        self.refuse_unread_for(files, needs)
        found = {name: self._read(name, each) for name, each in files.items()}
        pictures, splits = self.gather(found, needs)
        pairings = {}
        for name, each in splits.items():
            index: dict[str, int] = {}
            image, captions = np.array(
                [
                    (row, index.setdefault(text, len(index)))
                    for row, picture in enumerate(each)
                    for text in picture.answer
                ]
            ).T
            pairings[name] = Pairing(list(index), image, captions[:, None])
        return self.paired(pictures, pairings, needs)

    def _read(self, split: str, files: list[Path]) -> list[ImageFile]:
        """Each distinct image, with all its captions."""
        images: dict[str, ImageFile] = {}
        rows = self.rows(files, [self.image, self.caption])
        found = [ImageFile(image_in(row), self._captions(row), row.place) for row in rows]
        for each, digest in zip(found, digests_of(store_of(found)), strict=True):
            images.setdefault(digest, each._replace(answer=[])).answer.extend(each.answer)
        if not images:
            raise TzooError(f"data.{split}: holds no rows. Give an image and a caption in each.")
        return list(images.values())

    def _captions(self, row: Row) -> list[str]:
        cells = row.cells[1] if isinstance(row.cells[1], list) else row.cells[1:]
        texts = [row._replace(cells=[None, cell]).text(1).strip() for cell in cells]
        if not (texts and all(texts)):
            raise TzooError(
                f"{row.place}: '{self.caption}' is empty. Fill it in or remove the row."
            )
        return texts


class ClassCaptions(CaptionSource):
    """Labelled images, with captions made of their class names in lower case."""

    pictures: Annotated[PictureSource, Choice("data")]
    """Images with classes, such as `fashion_mnist` or `{type: images, train: photos}`."""
    templates: Annotated[tuple[Template, ...], Field(min_length=1)] = (PROMPT,)
    """Training draws one of these wordings for an image each time; `{}` is its class."""
    prompt: Template = PROMPT
    """The wording of the held-out captions, whose `caption_recall` is zero-shot accuracy."""

    @model_validator(mode="after")
    def _need_classes(self) -> Self:
        if not (self.pictures.images and "classes" in self.pictures.forms):
            raise OptionError("pictures", "holds no images with classes. Name a set that does")
        return self

    def prepare(self, needs: Needs) -> Data:
        pictures = self.pictures.prepare(
            Needs(
                "classes",
                open_labels=True,
                image_size=needs.image_size,
                channels=needs.channels,
                preprocess=needs.preprocess,
                history=needs.history,
                trains=needs.trains,
                format=needs.format,
            )
        )
        names = [label.replace("_", " ").lower() for label in pictures.labels or ()]
        pairings = {}
        for name, split in pictures.splits.items():
            assert isinstance(split, Pictures) and split.labels is not None
            wordings = self.templates if name == "train" else (self.prompt,)
            captions = [wording.replace(GAP, label) for label in names for wording in wordings]
            choices = split.labels[:, None] * len(wordings) + np.arange(len(wordings))
            pairings[name] = Pairing(captions, np.arange(len(split)), choices)
        return self.paired(pictures, pairings, needs)
