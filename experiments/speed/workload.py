"""A model, its data and its batch, described once for tzoo and for its peers."""

import tempfile
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

PATCH, CLASSES = 4, 10
TASKS = {
    "decoder": "causal_lm",
    "encoder": "masked_lm",
    "seq2seq": "seq2seq",
    "vit": "classification",
    "dual_encoder": "contrastive",
}
_SPECIAL_TOKENS = 5
_BERT = {
    "norm_position": "post",
    "embedding_norm": True,
    "token_types": 2,
    "head": {"type": "lm", "transform": "gelu", "bias": True},
}


@dataclass(frozen=True)
class Workload:
    family: str = "decoder"
    dim: int = 256
    depth: int = 4
    heads: int = 4
    length: int = 256
    """The most tokens in a row, or the side of an image."""
    batch: int = 16
    vocab: int = 8192
    expansion: int = 4
    activation: str = "gelu"
    dropout: float = 0.0
    attention_dropout: float = 0.0
    position: str = "learned"
    attention: Any = "dense"
    precision: str = "auto"
    """tzoo's."""
    data: dict[str, Any] | None = None
    """If unset, random data."""

    @property
    def hidden(self) -> int:
        return self.expansion * self.dim

    @property
    def has_images(self) -> bool:
        return self.family in ("vit", "dual_encoder")

    @property
    def flops(self) -> float:
        """Of a decoder's step, as nanoGPT counts them: attention as if it were not causal."""
        length = (self.length // PATCH) ** 2 if self.has_images else self.length
        weights = self.depth * (4 * self.dim + 2 * self.hidden) * self.dim + self.vocab * self.dim
        return self.batch * length * (6 * weights + 12 * self.depth * self.dim * length)

    def toy(self) -> Self:
        length = 16 if self.has_images else min(self.length, 48)
        return replace(self, dim=32, depth=1, heads=2, length=length, batch=2, vocab=99, data=None)

    def model(self) -> dict[str, Any]:
        sizes = ("dim", "depth", "heads", "dropout", "attention_dropout", "position", "attention")
        stack = {key: getattr(self, key) for key in sizes}
        stack["feedforward"] = {"type": "mlp", "hidden": self.hidden, "activation": self.activation}
        image, text = stack | {"patch_size": PATCH}, stack | {"max_length": self.length}
        own = {
            "encoder": text | _BERT,
            "vit": image,
            "dual_encoder": {
                "image": image,
                "text": stack,
                "shared_dim": self.dim,
                "max_length": self.length,
            },
        }
        return {"type": self.family, **own.get(self.family, text)}

    def run(self, scratch: Path) -> dict[str, Any]:
        """tzoo's run, without a budget. Its data is written under `scratch`."""
        return {
            "model": self.model(),
            "task": TASKS[self.family],
            "data": self.data or self._random_data(Path(tempfile.mkdtemp(dir=scratch))),
            "train": {"batch_size": self.batch, "precision": self.precision, "devices": 1},
        }

    def _random_data(self, folder: Path) -> dict[str, Any]:
        random, rows = np.random.default_rng(0), 16 * self.batch
        if self.has_images:
            for row in range(max(4 * self.batch, CLASSES)):
                (label := folder / f"class {row % CLASSES}").mkdir(exist_ok=True)
                pixels = random.integers(256, size=(self.length, self.length, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(label / f"{row}.png")
            images = {"type": "images", "train": str(folder), "val": None}
            captions = {"type": "class_captions", "pictures": images, "tokenizer": "char"}
            return images if self.family == "vit" else captions
        # So many characters that the tokenizer ends with `vocab` tokens.
        alphabet = [chr(0x20000 + number) for number in range(self.vocab - _SPECIAL_TOKENS)]
        text = "".join(alphabet + random.choice(alphabet, rows * self.length).tolist())
        common = {"val": None, "tokenizer": "char", "length": self.length}
        if self.family != "seq2seq":
            (folder / "text").write_text(text, encoding="utf-8")
            return {"type": "text", "train": str(folder / "text"), **common}
        cuts = random.integers(self.length // 2, self.length - 1, len(text)).cumsum()
        cuts = [0, *cuts[cuts < len(text)]]
        lines = [text[start:end] for start, end in pairwise(cuts)]
        sides = {"source": folder / "source", "target": folder / "target"}
        for file, side in zip(sides.values(), (lines, lines[::-1]), strict=True):
            file.write_text("\n".join(side), encoding="utf-8")
        return {"type": "parallel", "train": {k: str(v) for k, v in sides.items()}, **common}
