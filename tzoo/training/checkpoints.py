"""A run's checkpoints, in one format for every strategy and any number of devices.

A checkpoint is a folder that appears whole or not at all. It holds safetensors files with the
tensors, `extras.pt` with the rest of the trainer's state, and `state.json` with the run's progress.
The model's tensors are named `model/NAME`. With a weight average, they are that average.
The model's config and tokenizers lie beside them, so a checkpoint loads as a model folder does.
"""

import os
import pickle
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from tzoo.core.errors import TzooError
from tzoo.core.storage import read_json, read_versioned, write_json
from tzoo.models import storage
from tzoo.models.base import Model
from tzoo.training import ranks
from tzoo.training.budget import Progress
from tzoo.training.failures import RESUME, explained

if TYPE_CHECKING:  # torch.distributed.checkpoint is slow to import, and evaluation never needs it
    from tzoo.training.tensor_files import StoredTensors

FORMAT = 2
_KEPT = 2
_DAMAGE = (TzooError, SafetensorError, OSError, EOFError, RuntimeError, pickle.UnpicklingError)


class Checkpoints:
    """The `checkpoints/` of a run folder. With several ranks, all call `save` together."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def step_of(self, path: str | Path) -> int | None:
        """The step that `path` stands for, or None if it is no path of these checkpoints."""
        digits = Path(path).name.removeprefix("step-")
        return int(digits) if digits.isdecimal() and self.path(int(digits)) == Path(path) else None

    def steps(self) -> list[int]:
        return sorted(filter(None, map(self.step_of, self.folder.glob("step-*"))))

    def save(
        self, progress: Progress, tensors: Mapping[str, Tensor], extras: Any, model: Model
    ) -> None:
        """`extras` must hold only what `torch.load` reads with `weights_only`."""
        from tzoo.training import tensor_files

        path, draft = self.path(progress.step), self.folder / ".partial"

        def publish() -> None:
            with _reported(path):
                with (draft / "extras.pt").open("wb") as file:
                    torch.save(extras, file)
                    file.flush()
                    os.fsync(file.fileno())
                storage.describe_checkpoint(model, draft, _tensor_files(draft))
                state = {"files": _tensor_files(draft), "progress": asdict(progress)}
                write_json(draft / "state.json", state, FORMAT)
                draft.rename(path)
                _sync_folder(self.folder)
            self.prune()

        try:
            with _reported(path):
                tensor_files.write(draft, tensors)
            ranks.on_first(publish)
        except TzooError:
            shutil.rmtree(draft, ignore_errors=True)
            raise

    def prune(self, kept: int = _KEPT) -> None:
        """Keeps the latest checkpoints and those that they need, and clears debris."""
        steps = self.steps()
        latest = [self.progress(step) for step in steps[-kept:]]
        trunks = [self.progress(step) for step in {it.trunk for it in latest} if step in steps]
        needed = {step for progress in (*latest, *trunks) for step in progress.needed()}
        self.remove(set(steps) - needed)

    def remove(self, steps: Iterable[int]) -> None:
        for step in sorted(steps, reverse=True):
            # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
            self.path(step).rename(self.folder / f".old-{step}")
        for debris in [*self.folder.glob(".old-*"), *self.folder.glob(".partial")]:
            shutil.rmtree(debris, ignore_errors=True)

    def progress(self, step: int) -> Progress:
        with self._reading(step):
            return Progress.stored(read_json(self.path(step) / "state.json", FORMAT)["progress"])

    def latest(self) -> Progress:
        steps = self.steps()
        return self.progress(steps[-1]) if steps else Progress()

    def extras(self, step: int) -> tuple[int, Any]:
        """The checkpoint's format, and what was saved beside its tensors."""
        with self._reading(step):
            version, _ = read_versioned(self.path(step) / "state.json", FORMAT)
            return version, torch.load(self.path(step) / "extras.pt", "cpu", weights_only=True)

    def load(self, step: int, model: nn.Module) -> None:
        """Fills `model` in place with the weights that were, or would have been, validated."""
        with self.opened(step, model) as stored:
            stored.fill({f"model/{name}": tensor for name, tensor in weights_of(model).items()})

    @contextmanager
    def opened(self, step: int, model: nn.Module) -> Iterator["StoredTensors"]:
        """The checkpoint's tensors, once it is known that they are whole and fit `model`."""
        from tzoo.training import tensor_files

        path = self.path(step)
        with ExitStack() as files:
            with self._reading(step):
                version, state = read_versioned(path / "state.json", FORMAT)
                if version == 1:
                    stored = tensor_files.open_by_rank(path, state["shards"], files)
                elif missing := set(state["files"]) - set(_tensor_files(path)):
                    raise TzooError(f"{min(missing)} is missing.")
                else:
                    stored = tensor_files.open_written(path)
            found = {(n, t.shape) for n, t in stored.outlines.items() if n.startswith("model/")}
            if misfits := found ^ {(f"model/{n}", t.shape) for n, t in weights_of(model).items()}:
                raise TzooError(
                    f"{path}: does not fit the model at {min(misfits)[0]}. A block's code has "
                    "changed since it was saved: undo that, or choose another folder with --out."
                )
            yield stored

    @contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            with explained():  # so that a lack of memory is not taken for damage
                yield
        except _DAMAGE as error:
            if RESUME in str(error) or isinstance(error, PermissionError):
                raise TzooError(str(error)) from None
            earlier = [other for other in self.steps() if other < step]
            then = f"resume from step {earlier[-1]}" if earlier else "start again"
            cause = str(error).partition("\n")[0]
            raise TzooError(
                f"{self.path(step)}: this checkpoint is damaged or truncated. Restore it from a "
                f"copy, or delete it to {then}.\n{cause}"
            ) from None


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The tensors of the state dict, with each tied one once."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if torch.is_tensor(tensor):
            first.setdefault(id(tensor), (name, tensor.detach()))
    return dict(first.values())


def _tensor_files(folder: Path) -> list[str]:
    return sorted(file.name for file in folder.glob("*.safetensors"))


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder, and needs no such call
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        with explained():
            yield
    except (OSError, SafetensorError, TzooError, RuntimeError) as error:
        if RESUME in str(error):
            raise
        raise TzooError(
            f"{path}: cannot save the checkpoint: {getattr(error, 'strerror', None) or error}. "
            f"Free some disk space or mend the folder's permissions. {RESUME}"
        ) from None
