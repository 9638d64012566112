"""Small sets of photographs, as folders and as shards."""

import io
import json

import numpy as np
from PIL import Image

CLASSES = ("tench", "goldfish", "shark")


def photo(number, size=(24, 16), format="jpeg", **options):
    pixels = np.random.default_rng(number).integers(256, size=(4, 4, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize(size).save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def undecodable(jpeg):
    """With a Huffman table that only a decoder finds fault with."""
    table = jpeg.index(b"\xff\xc4") + 5
    return jpeg[:table] + b"\xff" * 16 + jpeg[table + 16 :]


def photos(count):
    """Each one's bytes and class number, sorted by class as shards often are."""
    return [(photo(number), number * len(CLASSES) // count) for number in range(count)]


def as_folder(folder, examples):
    for number, (content, label) in enumerate(examples):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        (folder / str(label) / f"{number:05}.jpg").write_bytes(content)
    return folder


def as_parquet(file, examples, names=None, **options):
    import pyarrow as pa
    from pyarrow import parquet

    rows = [{"image": {"bytes": it, "path": None}, "label": label} for it, label in examples]
    features = {"label": {"_type": "ClassLabel", "names": names}} if names else {}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.Table.from_pylist(rows).replace_schema_metadata(about)
    parquet.write_table(table, file, **{"row_group_size": 4} | options)
    return file


def as_tar(file, examples):
    return with_webdataset(file, [{"jpg": content, "cls": label} for content, label in examples])


def with_webdataset(file, samples):
    from webdataset import TarWriter

    with TarWriter(str(file)) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"set.v1/{number:05}", **sample})
    return file
