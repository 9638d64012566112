"""Peak memory of a float32 training step at 32,768 tokens: 2 layers, dim 128, 4 heads."""

import multiprocessing
import sys

import torch
from memory import whole_peak

import tzoo
from tzoo.cli.output import print_table

LENGTH = 32_768
PATTERNS = ("sliding_window", "longformer", "bigbird", "lsh", "neighbourhood")
EXTRAS = ({}, {"position": "alibi", "dropout": 0.1}, {"position": "relative", "dropout": 0.1})


def step(attention, extras):
    options = {"dim": 128, "depth": 2, "heads": 4, "attention": attention, **extras}
    if attention == "neighbourhood":
        model = tzoo.build("vit", image_size=(128, 256), patch_size=1, **options)
        inputs = torch.randn(1, 3, 128, 256)
    else:
        model = tzoo.build("decoder", vocab_size=256, **options)
        inputs = torch.randint(256, (1, LENGTH))
    optimizer = torch.optim.AdamW(model.parameters())
    model(inputs).square().mean().backward()
    optimizer.step()
    return (
        attention,
        ", ".join(f"{key} {value}" for key, value in extras.items()),
        f"{whole_peak() / 1e9:.2f}",
    )


if __name__ == "__main__":
    cases = [(name, extras) for name in PATTERNS for extras in EXTRAS]
    cases += [("linear", {}), ("linear", {"dropout": 0.1})]
    cases = [case for case in cases if case[0] in sys.argv or not sys.argv[1:]]
    # A process for each case, so that each peak is its own.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.starmap(step, cases, chunksize=1)
    print_table(("attention", "with", "GB, whole process"), rows)
