"""The end of a run: its model is saved and scored, and its result is written."""

import sys
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path

import torch

from tzoo.core.errors import TzooError
from tzoo.core.notices import Notice
from tzoo.core.storage import read_json, write_json
from tzoo.hub.adapter import adapter_of
from tzoo.hub.naming import fingerprint
from tzoo.models import storage
from tzoo.models.base import Model
from tzoo.tasks.records import SUFFIX, save_records
from tzoo.training import ranks
from tzoo.training.adaptation import merge_lora
from tzoo.training.assessment import Assessment
from tzoo.training.budget import Progress
from tzoo.training.choices import (
    Choices,
    describe_hardware,
    noting_kernels,
    pick_device,
)
from tzoo.training.config import Pretrained
from tzoo.training.folder import FORMAT, RunFolder
from tzoo.training.memory import PeakMemory, capped
from tzoo.training.scoring import Scores, score
from tzoo.training.setup import Setup


@dataclass
class Result(Assessment):
    """A finished run."""

    folder: Path = field(default_factory=Path)

    @classmethod
    def read(cls, folder: Path) -> "Result":
        result = cls.stored(read_json(RunFolder(folder).result, FORMAT))
        result.folder = folder
        return result

    @cached_property
    def model(self) -> Model:
        """The saved model, in eval mode."""
        return storage.load(RunFolder(self.folder).model)


def finish(
    setup: Setup,
    folder: RunFolder,
    progress: Progress,
    choices: Choices,
    model: Model,
    memory: PeakMemory,
    validated: Scores | None = None,
) -> None:
    """Evaluates and saves the chosen checkpoint. Test data is read here and nowhere else.

    `validated` holds the validation scores of those very weights, if training left them.
    """
    train, device = setup.run.train, pick_device(setup.run.train)
    model.to(torch.float64 if choices.precision == "64-true" else torch.float32)
    step = progress.kept_step(train)
    if step:
        folder.checkpoints.load(step, model)
    model.scaffold = None
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    adapter_notices = _save_adapter(setup, model, folder)
    merge_lora(model)
    ranks.together(partial(storage.write, model, folder.model, writes=ranks.rank() == 0))

    scores = {"val": validated} if validated else {}
    for split in ("val", "test"):
        if split in setup.data.splits and split not in scores:
            with capped(device), noting_kernels([] if step else progress.kernels, training=False):
                scores[split] = score(model.to(device), setup, split, choices.precision)
    memory.read()
    assessment = Assessment.of(setup, scores)
    assessment.notices += adapter_notices
    metrics = assessment.metrics
    if progress.step:
        metrics["train/tokens_per_second"] = progress.tokens_per_second
    metrics |= {
        "train/seconds": progress.seconds,
        "train/tokens": progress.tokens,
        "train/steps": progress.step,
        "train/peak_memory_bytes": progress.peak_memory or memory.peak,
    }
    if progress.skipped:
        metrics["train/skipped_steps"] = progress.skipped
    if progress.stopped:
        text = f"A callback ended the run at step {progress.step:,}, before its budget was spent."
        assessment.notices.append(Notice("cut", "", text))
    if train.keeps_best:
        metrics["train/best_step"] = step
    tokenizer = setup.data.tokenizer
    result = assessment.dump() | {
        "signatures": {
            name: it for each in scores.values() for name, it in each.signatures.items()
        },
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "trained_parameters": trained,
        "seed": train.seed,
        "continued_from": folder.continued_from,
        "choices": choices._asdict()
        | {
            "kernel": "+".join(sorted(progress.kernels)) or None,
            "lr": train.optimizer.lr if progress.step else None,
            "length": setup.data.length,
        },
        "data": {
            "fingerprint": setup.data.fingerprint,
            "tokenizer": tokenizer and tokenizer.fingerprint,
            "counts": setup.data.counts,
        },
        "versions": {"python": sys.version.split()[0]}
        | {name: version(name) for name in ("tzoo", "torch", "lightning", "tokenizers")},
        "hardware": describe_hardware(device) | {"devices": ranks.size()},
    }

    def publish() -> None:
        for split, found in scores.items():
            save_records(folder.records / f"{split}{SUFFIX}", found.records, found.running_text)
        write_json(folder.result, result | {"model": fingerprint(str(folder.model))}, FORMAT)
        folder.checkpoints.prune(kept=1)

    ranks.on_first(publish)


def _save_adapter(setup: Setup, model: Model, folder: RunFolder) -> list[Notice]:
    """Saves LoRA's updates alone, if the weights that they change began in `transformers`."""
    start = setup.run.model
    if not (setup.run.train.lora and isinstance(start, Pretrained) and model.origin):
        return []
    try:
        adapter = adapter_of(model, setup.outline, start.source)
    except TzooError as error:
        text = f"No adapter for peft is saved: {error}. The saved model holds LoRA's updates."
        return [Notice("changed", "", text)]
    ranks.on_first(partial(adapter.write, folder.adapter))
    return []
