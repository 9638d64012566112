"""Sharded checkpoints of release 0.1 resume, and so do those that Lightning wrote for it."""

import os
import subprocess
import sys

import pytest
import torch

from tests.training import release_checkpoints
from tests.training.processes import free_port
from tzoo.core.shipped import ROOT


@pytest.mark.slow
def test_each_ends_where_the_release_would_have(release, data, tmp_path):
    for role, code in {"write": release, "resume": ROOT}.items():
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        subprocess.run(
            [*launcher, release_checkpoints.__file__, role, data],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(code)},
            check=True,
        )
    resumed, unbroken = (torch.load(tmp_path / f"{role}.pt") for role in ("resume", "write"))
    assert len(resumed) == 6
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-5)
