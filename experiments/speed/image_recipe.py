"""What augmentation costs for each image, and a masked autoencoder's step beside `transformers`.

python experiments/speed/image_recipe.py [augmentation] [pretraining]

Times are those of one core, so they hold on a busy machine too. Contenders take turns.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import torch
from harness import spread
from large_images import BATCH, batches, photos, torchvision_batches, write

from tzoo.cli.output import print_table
from tzoo.tasks.mixing import mixed
from tzoo.training.config import read_run
from tzoo.training.loaders import StepDataset
from tzoo.training.setup import Setup, prepare

CLASSES, TURNS, CPU = 100, 7, torch.device("cpu")
CROP, BOTH = ["random_resized_crop"], ["random_resized_crop", "rand_augment"]
MIXING = {"type": "classification", "mixup": 0.8, "cutmix": 1.0}
VIT = {"type": "vit", "image_size": 224, "patch_size": 16, "dim": 192, "depth": 6, "heads": 3}

Work = Callable[[], object]


def in_turns(title: str, contenders: Mapping[str, Work]) -> None:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + TURNS):
        for name, work in contenders.items():
            began = time.process_time()
            work()
            times[name].append((time.process_time() - began) / BATCH)
    first, ours = next(iter(times.items()))
    rows = [
        [
            name,
            f"{median(own[1:]) * 1e3:.2f}",
            spread([b / a for a, b in zip(ours, own, strict=True)][1:]),
        ]
        for name, own in times.items()
    ]
    print_table(("", "ms an image", f"beside {first}"), rows, title)


def prepared(folder: Path, task: Any, augment: Any, model: Any = VIT) -> Setup:
    data = {"type": "images", "train": str(folder), "val": 0, "augment": augment}
    train = {"batch_size": BATCH}
    return prepare(read_run({"model": model, "task": task, "data": data, "train": train}))


def on_the_host(folder: Path, augment: Any) -> Work:
    steps, numbers = StepDataset(prepared(folder, MIXING, augment), 0, 1, 1), count()
    return lambda: steps[next(numbers)]


def on_the_device(folder: Path) -> Work:
    (read,) = StepDataset(prepared(folder, MIXING, BOTH), 0, 1, 1)[0]
    return lambda: mixed(read.to(CPU).batch, CLASSES)


def torchvisions(folder: Path, as_bytes: bool) -> Work:
    """As its reference scripts do it, or with its own decoder and uint8 throughout, unmixed."""
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.RandAugment()]
    read = torchvision_batches(folder, steps, as_bytes)
    if as_bytes:
        return read.__next__
    mixers = [v2.MixUp(alpha=0.8, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)]
    mix = v2.RandomChoice(mixers)
    return lambda: mix(*next(read))


def timms(folder: Path) -> Work:
    """With its prefetcher, which also leaves bytes to the device; unmixed."""
    from timm.data import create_transform

    transform = create_transform(
        224, is_training=True, auto_augment="rand-m9", interpolation="bilinear", use_prefetcher=True
    )
    return batches(folder, transform).__next__


def augmentation(folder: Path) -> None:
    contenders = {
        "tzoo": on_the_host(folder, BOTH),
        "tzoo, crop alone": on_the_host(folder, CROP),
        "tzoo, the device's part": on_the_device(folder),
        "torchvision": torchvisions(folder, False),
        "torchvision, uint8": torchvisions(folder, True),
        "timm": timms(folder),
    }
    in_turns("From JPEGs of 500 x 375 to a batch at 224 pixels", contenders)


def pretraining(folder: Path) -> None:
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    head = {"type": "pixels", "dim": 128, "depth": 2, "heads": 4}
    setup = prepared(folder, "masked_image", CROP, VIT | {"head": head})
    ours, task, batch = setup.build_model(), setup.run.task, setup.batch("train", *setup.batches[0])
    sizes = {"hidden_size": 192, "num_hidden_layers": 6, "num_attention_heads": 3}
    sizes |= {"intermediate_size": 768, "decoder_hidden_size": 128, "decoder_num_hidden_layers": 2}
    sizes |= {"decoder_num_attention_heads": 4, "decoder_intermediate_size": 512}
    theirs = ViTMAEForPreTraining(ViTMAEConfig(**sizes, norm_pix_loss=True))

    def step(model: torch.nn.Module, loss: Callable[[], torch.Tensor], bf16: bool) -> Work:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

        def work() -> None:
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                value = loss()
            value.backward()
            optimizer.step()
            optimizer.zero_grad()

        return work

    contenders = {
        "tzoo, bf16": step(ours, lambda: task.loss(ours, batch, None) / task.count(batch), True),
        "transformers, bf16": step(theirs, lambda: theirs(batch["pixel_values"]).loss, True),
        "transformers": step(theirs, lambda: theirs(batch["pixel_values"]).loss, False),
    }
    in_turns("A step of pretraining at 224 pixels", contenders)


def main() -> None:
    torch.set_num_threads(1)
    benchmarks = {each.__name__: each for each in (augmentation, pretraining)}
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name, "photos"), "folder", photos(200, 500))
        for wanted in sys.argv[1:] or benchmarks:
            benchmarks[wanted](folder)


if __name__ == "__main__":
    main()
