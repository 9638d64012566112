import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tzoo.ops import onednn
from tzoo.ops.hardware import has_fast_bf16

pytestmark = pytest.mark.skipif(
    not (onednn.MULTIPLIES_INT8 and has_fast_bf16("cpu")), reason="needs oneDNN and bf16"
)


def compilations(images, steps):
    """Counted in a process of its own, since oneDNN sizes its cache only once."""
    command = [sys.executable, "-m", "tzoo.cli.main", "train", "fashion_best"]
    command += ["--out", f"{images}-{steps}", "train.accelerator=cpu"]
    command += [f"data={{type: images, train: {images}, size: 28, val: 0.2}}"]
    command += ["train.epochs=null", f"train.steps={steps}"]
    inherited = {name: it for name, it in os.environ.items() if "CACHE_CAPACITY" not in name}
    variables = inherited | {"ONEDNN_VERBOSE": "profile_create"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    return done.stdout.count("create:cache_miss")


def test_further_steps_of_a_model_with_many_shapes_compile_no_kernel(tmp_path):
    images = tmp_path / "images"
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(800, 28, 28))):
        (folder := images / f"class_{index % 10}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    assert compilations(images, 5) == compilations(images, 2) > 0
