"""What workers send to the trainer."""

import os
import pickle
import sys
from itertools import islice
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.training.runs import tiny
from tzoo.ops import hardware
from tzoo.tasks.classification import Classification
from tzoo.training.loaders import MicroBatch, StepDataset, TrainingLoader
from tzoo.training.parcels import parcel
from tzoo.training.setup import prepare

CPU = torch.device("cpu")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@given(
    st.lists(st.sampled_from([0, 1, 3, 70]), max_size=3),
    st.sampled_from([torch.uint8, torch.bool, torch.int64, torch.bfloat16]),
)
def test_a_parcel_arrives_as_its_tensor(shape, dtype):
    tensor = (torch.rand(*shape, 2) * 3).to(dtype)[..., 1].transpose(0, -1)
    arrived = pickle.loads(ForkingPickler.dumps(parcel(tensor)))
    torch.testing.assert_close(arrived, tensor, rtol=0, atol=0)


@linux
def test_a_worker_sends_bytes_without_dev_shm(data):
    setup = prepare(tiny(data, "images", data__size=96, data__augment=True))
    loader = TrainingLoader(StepDataset(setup, 0, 1, 1), lambda: 0, workers=1, pinned=False)
    for step, sent in enumerate(islice(loader, 3)):
        assert sent.batch["pixel_values"].dtype == torch.uint8
        assert not any(tensor.is_shared() for tensor in sent.batch.values())
        expected = setup.batch("train", *setup.batches[step])
        torch.testing.assert_close(sent.to(CPU).batch, expected, rtol=0, atol=0)


def test_a_task_that_makes_its_own_batch_gets_finished_images(data):
    class Inverting(Classification):
        def batch(self, *args):
            batch = super().batch(*args)
            return batch | {"pixel_values": -batch["pixel_values"]}

    setup = prepare(tiny(data, "images"))
    plain = setup.batch("train", *setup.batches[0])["pixel_values"]
    setup.run = setup.run.model_copy(update={"task": Inverting()})
    read = MicroBatch.read(setup, "train", *setup.batches[0])
    assert torch.equal(read.to(CPU).batch["pixel_values"], -plain)


@pytest.mark.parametrize(("quota", "usable"), [("max 100000", 6), ("250000 100000", 3)])
def test_workers_are_counted_by_affinity_and_quota(quota, usable, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(hardware, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    assert hardware.usable_cpus() == usable
