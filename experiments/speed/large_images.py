"""How soon `tzoo train` starts on many JPEGs, and how fast they are read beside torchvision.

python experiments/speed/large_images.py --count 100000 --forms folder,tar,parquet
"""

import argparse
import io
import json
import os
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from harness import Ticks, race
from PIL import Image

from tzoo.data.pruning import usage
from tzoo.training.config import read_run
from tzoo.training.loaders import StepDataset, TrainingLoader
from tzoo.training.setup import prepare

_CLASSES, _PER_SHARD, BATCH = 100, 5000, 32
_MODEL = {"type": "vit", "image_size": 224, "patch_size": 16, "dim": 64, "depth": 2, "heads": 2}


def photos(count: int, width: int) -> Iterator[tuple[bytes, int]]:
    """Distinct JPEGs, sorted by class. At a width of 500 they are ImageNet's size: 110 kB."""
    from matplotlib.cbook import get_sample_data

    portrait = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
    pixels = np.asarray(portrait.resize((width, width * 3 // 4)))
    grain = np.random.default_rng(0).normal(0, 6, pixels.shape)
    photo = Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8))
    photo.save(stream := io.BytesIO(), "jpeg", quality=96)
    content = bytearray(stream.getvalue())
    table = content.index(b"\xff\xdb") + 5
    for number in range(count):  # other quantizers give other pixels, with no need to encode again
        content[table + 1 : table + 8] = (2 + (number >> 3 * n & 7) for n in range(7))
        yield bytes(content), number * _CLASSES // count


def write(folder: Path, form: str, examples: Iterator[tuple[bytes, int]]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    folder.mkdir(parents=True)
    for shard, batch in enumerate(iter(lambda: list(islice(examples, _PER_SHARD)), [])):
        if form == "parquet":  # as most sets on the Hub are: Snappy, in row groups of 100
            rows = [{"image": {"bytes": it, "path": None}, "label": label} for it, label in batch]
            parquet.write_table(pa.Table.from_pylist(rows), folder / f"{shard:04}.parquet", 100)
        elif form == "tar":
            with tarfile.open(folder / f"{shard:04}.tar", "w") as archive:
                for number, (content, label) in enumerate(batch):
                    for suffix, value in (("cls", b"%d" % label), ("jpg", content)):
                        member = tarfile.TarInfo(f"{number:04}.{suffix}")
                        member.size = len(value)
                        archive.addfile(member, io.BytesIO(value))
        else:
            for number, (content, label) in enumerate(batch):
                (folder / str(label)).mkdir(exist_ok=True)
                (folder / f"{label}/{shard:04}{number:04}.jpg").write_bytes(content)
    os.sync()
    time.sleep(3)  # the index of newer files is not kept


def run_on(folder: Path, **data: object) -> dict[str, object]:
    return {
        "model": _MODEL,
        "task": "classification",
        "data": {"type": "images", "train": str(folder), **data},
        "train": {"steps": 10**5, "batch_size": BATCH},
    }


def start(name: str, folder: Path, scratch: Path) -> None:
    """Times `tzoo train` until it has logged its first step (Linux)."""
    out, cache = scratch / name, scratch / f"cache of {folder.name}"
    (file := scratch / "run.yaml").write_text(json.dumps(run_on(folder)))
    command = [sys.executable, "-m", "tzoo.cli.main", "train", file, "--out", out]
    began, peak, log = time.perf_counter(), 0, out / "metrics.csv"
    process = psutil.Popen(command, env=os.environ | {"TZOO_CACHE": str(cache)})
    try:
        while not (log.exists() and len(log.read_text().splitlines()) > 1):
            if process.poll() is not None:
                raise SystemExit(f"{name}: tzoo train ended with {process.returncode}")
            with suppress(psutil.NoSuchProcess):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in tree))
            time.sleep(0.4)
    finally:
        process.kill()
    seconds, disk = time.perf_counter() - began, usage(cache)[0]
    print(f"{name}: {seconds:.1f} s, {peak / 1e6:,.0f} MB of memory, {disk / 1e6:,.0f} MB of cache")


def forget(folder: Path) -> None:
    """Drops the files from the system's page cache, so that they are read from the disk."""
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def ours(folder: Path, crops: bool, ticks: Ticks) -> None:
    torch.set_num_threads(1)
    os.environ["TZOO_CACHE_LIMIT"] = "4MB"  # so that every image is decoded
    run = run_on(folder, val=0, augment="random_resized_crop" if crops else False)
    loaded = iter(TrainingLoader(StepDataset(prepare(read_run(run)), 0, 1, 1), int, 0, False))
    for _ in ticks:
        next(loaded)


def batches(folder: Path, transform: Any, **reader: Any) -> Iterator[Any]:
    """Random batches without end, from torchvision's `ImageFolder`."""
    from torchvision.datasets import ImageFolder

    images = ImageFolder(folder, transform, **reader)
    order = torch.utils.data.RandomSampler(images, num_samples=10**9)
    return iter(torch.utils.data.DataLoader(images, BATCH, sampler=order))


def torchvision_batches(folder: Path, steps: list[Any], as_bytes: bool) -> Iterator[Any]:
    """As its ImageNet example reads, or tuned: its own decoder, and uint8 throughout."""
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    if as_bytes:
        return batches(folder, v2.Compose(steps), loader=partial(decode_image, mode="RGB"))
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize([0.5], [0.5])]
    return batches(folder, v2.Compose([*steps, *floats]))


def torchvisions(folder: Path, crops: bool, as_bytes: bool, ticks: Ticks) -> None:
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    resize = v2.RandomResizedCrop(224) if crops else v2.Resize((224, 224))
    loaded = torchvision_batches(folder, [resize], as_bytes)
    for _ in ticks:
        next(loaded)


def read(folder: Path, crops: bool, repeats: int) -> None:
    contenders = {
        "tzoo": partial(ours, folder, crops),
        "ImageFolder": partial(torchvisions, folder, crops, False),
        "ImageFolder, tuned": partial(torchvisions, folder, crops, True),
    }
    what = "random resized crops" if crops else "whole images"
    race(f"{BATCH} {what} from {folder.name}, on one core", contenders, 5, repeats, warmup=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000, help="0 times no start")
    parser.add_argument("--width", type=int, default=500, help="of the photos, in pixels")
    parser.add_argument("--forms", default="folder", help="of folder, tar and parquet")
    parser.add_argument("--no-race", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keeps the photos for next time")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["TZOO_CACHE"] = str(scratch / "cache")

        def written(form: str, count: int, width: int) -> Path:
            if not (folder := (given.keep or scratch) / f"{form} {count} x {width}").exists():
                write(folder, form, photos(count, width))
            return folder.resolve()

        for form in given.forms.split(",") if given.count else ():
            forget(folder := written(form, given.count, given.width))
            for turn in ("first", "second"):
                start(f"{folder.name}, {turn} start", folder, scratch)
        if not given.no_race:
            for crops in (False, True):
                read(written("folder", 500, 500), crops, repeats=3)
            read(written("folder", 100, 3000), True, repeats=1)


if __name__ == "__main__":
    main()
