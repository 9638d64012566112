"""The files of a Hugging Face checkpoint, in a folder or on the hub."""

import json
import pickle
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.models.storage import read_weights

CHAT_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
_DESCRIPTIONS = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", *CHAT_TEMPLATES),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    "*_Pooling/config.json",
)
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class Checkpoint:
    """`name` is a folder, or else a repository, perhaps with `@revision`."""

    def __init__(self, name: str) -> None:
        self.name = name
        folder = Path(name).expanduser()
        self.repository = None if folder.is_dir() else name.partition("@")[0]
        if not self.repository:
            self.folder = folder
        elif folder.exists() or name.startswith((".", "/", "~")):
            raise TzooError(f"{self}: there is no such folder. Name the one with config.json.")
        else:
            self.folder = _download(self.repository, name.partition("@")[2] or None, _DESCRIPTIONS)
        if not (name and (self.folder / "config.json").is_file()):
            raise TzooError(f"{self}: holds no config.json. Name a checkpoint or its folder.")

    def __str__(self) -> str:
        return f"hf:{self.name}"

    def json(self, file: str, kind: type = dict) -> Any:
        """A file's content; nothing if there is no such file."""
        path = self.folder / file
        try:
            content = json.loads(path.read_bytes()) if path.exists() else kind()
        except (OSError, ValueError, RecursionError) as error:
            raise TzooError(f"{path}: damaged ({error}). Download or restore it again.") from None
        if not isinstance(content, kind):
            expected = "object" if kind is dict else "array"
            raise TzooError(f"{path}: expected a JSON {expected}. Download or restore it again.")
        return content

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """Mapped from the files, not yet read."""
        for file in _WEIGHTS:
            index = f"{file}.index.json"
            if not (self.folder / index).exists():
                self._fetch([file], [index])
            if (self.folder / file).exists():
                return _read(self.folder / file)
            if shards := sorted(set(map(str, self.json(index).get("weight_map", {}).values()))):
                if any(Path(shard).name != shard for shard in shards):
                    raise TzooError(f"{self.folder / index}: names a file outside of its folder.")
                self._fetch(shards)
                return {k: v for shard in shards for k, v in _read(self.folder / shard).items()}
        raise TzooError(f"{self}: holds no weights; expected {' or '.join(_WEIGHTS)}, or shards.")

    def _fetch(self, files: Sequence[str], alternatives: Sequence[str] = ()) -> None:
        if self.repository and not all((self.folder / file).exists() for file in files):
            # A snapshot's folder is named for its commit, so all files come from the same one.
            _download(self.repository, self.folder.name, (*files, *alternatives))


@cache
def _download(repository: str, revision: str | None, files: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class SilentBar(tqdm):
        """A disabled bar for small files. The library's global switch would reset user settings."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    bars = SilentBar if files is _DESCRIPTIONS else None
    try:
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=[*files], tqdm_class=bars
            )
        )
    except Exception as error:  # of the hub, its HTTP client or the disk, with no common base
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise TzooError(
            f"hf:{repository}: is no folder, and cannot be downloaded: {cause.rstrip('.')}. "
            "Check the name and the connection; a private or gated model needs `hf auth login`."
        ) from None


def _read(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".safetensors":
        return read_weights(file)
    try:
        content = torch.load(file, "cpu", weights_only=True, mmap=is_zipfile(file))
    except pickle.UnpicklingError:
        content = None
    except Exception as error:  # a damaged archive fails in many ways
        raise TzooError(f"{file}: unreadable ({error}). Download or restore it again.") from None
    if not (isinstance(content, dict) and all(isinstance(v, Tensor) for v in content.values())):
        raise TzooError(f"{file}: holds something other than tensors. Use safetensors weights.")
    return content
