"""torchvision's sets of small images, by name."""

from typing import Any, ClassVar

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.data.augment import Augment
from tzoo.data.base import Data, Form, Needs
from tzoo.data.cache import cache_folder, cached_json, locked
from tzoo.data.downloads import local
from tzoo.data.hashes import Hashes
from tzoo.data.holdout import Fraction
from tzoo.data.image_index import hash_pixels
from tzoo.data.labels import label_set
from tzoo.data.pictures import ArrayStore, ImageExample, PictureSource, digest_of
from tzoo.data.pool import Pool
from tzoo.data.subset import with_train_fraction


class VisionSet(PictureSource):
    """A published training and test set, which torchvision downloads and checks."""

    forms: ClassVar[tuple[Form, ...]] = ("classes", "images")
    loader: ClassVar[str]
    """Its class in `torchvision.datasets`."""
    folder: ClassVar[str]
    """Where that class keeps it, below its root."""

    val: Fraction = 0.1
    """The fraction of the training images to validate on. `test` is the published test set."""

    def prepare(self, needs: Needs) -> Data:
        stores, splits, place = [], {}, self.entry().name
        for store, name in enumerate(("train", "test")):
            dataset = self._load(name)
            pixels = np.asarray(dataset.data)
            pixels = pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)
            stores.append(ArrayStore(np.ascontiguousarray(pixels), f"{place}'s {name} set"))
            classes = tuple(label.partition(" - ")[0] for label in dataset.classes)  # "0 - zero"
            targets = np.asarray(dataset.targets).tolist()
            known = _digests_and_keys(stores[-1].array)
            splits[name] = [
                ImageExample(store, row, classes[target], digest, place, Hashes(key))
                for row, (target, (digest, key)) in enumerate(zip(targets, known, strict=True))
            ]
        pool = Pool(splits, {"val": self.val} if self.val else {}, "images").drawn(needs)
        placed = {"test": [(label, place) for label in classes]}
        labels = label_set(placed, needs.labels or classes) if needs.form == "classes" else None
        _, channels, size, _ = stores[0].array.shape
        preprocess = self.preprocessing(needs, {"size": size, "channels": channels})
        pool = with_train_fraction(pool, self.train_fraction, needs)
        return self.assemble(stores, pool, labels, preprocess, needs)

    def _load(self, split: str) -> Any:
        from torchvision import datasets

        downloaded = cache_folder() / "downloads" / self.folder
        root = (local(self.folder) or downloaded).parent
        with locked(downloaded):
            try:
                return getattr(datasets, self.loader)(root, train=split == "train", download=True)
            except (OSError, RuntimeError, EOFError) as error:
                raise TzooError(
                    f"{self.entry().name}: cannot be loaded or downloaded "
                    f"({' '.join(str(error).split())[:200]}). Try again, or point TZOO_DATA at a "
                    f"folder that holds torchvision's {self.folder}."
                ) from None


def _digests_and_keys(images: np.ndarray) -> list[tuple[str, int]]:
    """They are computed once, for all ranks, trials and later runs."""
    return cached_json(
        "hashes",
        [images.shape, digest_of(images)],
        lambda: [(digest_of(image), hash_pixels(image)) for image in images],
    )


class Mnist(VisionSet):
    """Handwritten digits, grey and 28 pixels wide (LeCun et al., 1998)."""

    loader: ClassVar[str] = "MNIST"
    folder: ClassVar[str] = "MNIST"
    usual: ClassVar[Augment] = Augment(shift=0.07)


class FashionMnist(VisionSet):
    """Clothes, grey and 28 pixels wide (Xiao et al., 2017)."""

    loader: ClassVar[str] = "FashionMNIST"
    folder: ClassVar[str] = "FashionMNIST"
    usual: ClassVar[Augment] = Augment(shift=0.07, flip=True)


class Cifar10(VisionSet):
    """Photographs 32 pixels wide, in 10 classes (Krizhevsky, 2009)."""

    loader: ClassVar[str] = "CIFAR10"
    folder: ClassVar[str] = "cifar-10-batches-py"


class Cifar100(VisionSet):
    """Photographs 32 pixels wide, in 100 classes (Krizhevsky, 2009)."""

    loader: ClassVar[str] = "CIFAR100"
    folder: ClassVar[str] = "cifar-100-python"
