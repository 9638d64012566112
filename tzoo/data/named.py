"""Public text data sets, by name."""

from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from tzoo.core.errors import OptionError, TzooError
from tzoo.data.base import Form, Needs
from tzoo.data.corpus import Stream
from tzoo.data.downloads import fetch, local
from tzoo.data.examples import Example, Examples, ExampleSource, PooledSource
from tzoo.data.files import expand
from tzoo.data.holdout import Fraction
from tzoo.data.parallel import Sides
from tzoo.data.pool import Pool
from tzoo.data.table import Table
from tzoo.data.text import TextSource, stream_of

Language = Literal["en", "de", "fr"]

_GITHUB = "https://raw.githubusercontent.com"
SHAKESPEARE_URL = (
    f"{_GITHUB}/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e"
    "/data/tinyshakespeare/input.txt"
)
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
MULTI30K_URL = f"{_GITHUB}/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1"
MULTI30K_SHA256 = {
    "raw/test_2016_flickr.de.gz": (
        "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8"
    ),
    "raw/test_2016_flickr.en.gz": (
        "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9"
    ),
    "raw/test_2016_flickr.fr.gz": (
        "6d326e188d259fb1d04ac19eae3af956559b3a0b93d7635e56c90987c40c8b90"
    ),
    "raw/train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "raw/train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "raw/train.fr.gz": "622e75069e9f4c577425c4f277116ce66e63a2401c0a2312d90073cb12379a3c",
    "raw/val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "raw/val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "raw/val.fr.gz": "ca3106f1a72390591d25f6c45cb4cd39dec4cd3f123e099748a3ce5256c160e9",
    "tok/test_2016_flickr.lc.norm.tok.de": (
        "c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4"
    ),
    "tok/test_2016_flickr.lc.norm.tok.en": (
        "5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2"
    ),
    "tok/train.lc.norm.tok.de": (
        "cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505"
    ),
    "tok/train.lc.norm.tok.en": (
        "08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119"
    ),
    "tok/val.lc.norm.tok.de": ("97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00"),
    "tok/val.lc.norm.tok.en": ("46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec"),
}


class PythonDocs(TextSource):
    """The topics of Python's `help()`: about 400 KB of English, which varies with the release."""

    def streams(self) -> dict[str, Stream]:
        from pydoc_data.topics import topics

        # Some topics repeat others whole, which would put held-out text into training.
        paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
        return _beside(Stream.of(["\n\n".join(paragraphs)], documents=False), self)


class Shakespeare(TextSource):
    """Plays by Shakespeare, as collected for char-rnn (Karpathy, 2015)."""

    def streams(self) -> dict[str, Stream]:
        file = fetch("shakespeare/input.txt", SHAKESPEARE_URL, SHAKESPEARE_SHA256)
        return _beside(stream_of([file]), self)


def _beside(train: Stream, source: TextSource) -> dict[str, Stream]:
    return {"train": train} | {name: stream_of(expand(at)) for name, at in source.files().items()}


class Multi30k(ExampleSource):
    """Image captions (Elliott et al., 2016), for non-commercial use. `test` is the 2016 set."""

    forms: ClassVar[tuple[Form, ...]] = ("pairs",)

    source: Language = "en"
    """The language to translate from."""
    target: Language = "de"
    """The language to translate into."""
    tokenized: bool = False
    """Reads the lower-cased, tokenized English and German that papers score, not the raw text."""

    @model_validator(mode="after")
    def _check_languages(self) -> Self:
        if self.source == self.target:
            raise OptionError("target", "must differ from the source language")
        if self.tokenized and "fr" in (self.source, self.target):
            raise OptionError("tokenized", "is available for en and de only")
        return self

    def examples(self, form: Form) -> Examples:
        stems = {"train": "train", "val": "val", "test": "test_2016_flickr"}
        return {
            name: Sides(
                source=self._file(stem, self.source), target=self._file(stem, self.target)
            ).read()
            for name, stem in stems.items()
        }

    def _file(self, stem: str, language: str) -> Path:
        name = (
            f"tok/{stem}.lc.norm.tok.{language}" if self.tokenized else f"raw/{stem}.{language}.gz"
        )
        return fetch(f"multi30k/{name}", f"{MULTI30K_URL}/{name}", MULTI30K_SHA256[name])


class Sst2(PooledSource):
    """Sentences from film reviews, labelled by the annotators of Socher et al. (2013)."""

    forms: ClassVar[tuple[Form, ...]] = ("classes", "pairs", "text")

    val: Fraction = 0.1
    """The fraction of the training rows to validate on. `test` is the published development set."""

    def pool(self, needs: Needs) -> Pool[Example]:
        train, test = local("sst2/train.tsv"), local("sst2/dev.tsv")
        if not (train and test):
            raise TzooError(
                "sst2 is not downloaded for you. Save train.tsv and dev.tsv, with the columns "
                "'sentence' and 'label' as in GLUE, in the folder sst2 under TZOO_DATA."
            )
        labels: dict[str, Any] = {"label_names": {"0": "negative", "1": "positive"}}
        if needs.form == "text":
            labels = {"label": None}
        return Table(train=train, val=self.val, test=test, text="sentence", **labels).pool(needs)
