"""Which device and precision a run gets, on machines that the tests only describe."""

from types import SimpleNamespace

import pytest
import torch

from tests.training.runs import tiny
from tzoo import TzooError
from tzoo.ops import compiling, hardware
from tzoo.training import choices
from tzoo.training.settings import Train
from tzoo.training.setup import prepare

CUDA = torch.device("cuda", 0)


def pose(monkeypatch, capability, built=()):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "card")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(choices, "has_fast_bf16", lambda device: capability >= (8, 0))


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [
        ((7, 0), ["sm_75", "sm_80", "compute_120"], False),
        ((8, 9), ["sm_75", "sm_86", "sm_90"], True),
        ((12, 0), ["sm_80", "sm_90a", "sm_100"], False),
        ((12, 1), ["sm_80", "compute_90"], True),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_a_card_runs_the_code_of_its_generation_and_earlier_ptx(
    capability, built, runs, monkeypatch
):
    pose(monkeypatch, capability, built)
    assert (hardware.lacking_kernels(0) is None) == runs


@pytest.mark.parametrize(
    ("capability", "changes", "model_type", "precision"),
    [
        ((6, 1), {}, None, "32-true"),
        ((7, 5), {}, "bert", "16-mixed"),
        ((7, 5), {}, "t5", "32-true"),
        ((7, 5), {"strategy": "fsdp"}, None, "32-true"),
        ((8, 0), {}, "t5", "bf16-mixed"),
        ((8, 0), {}, "gpt_neox", "16-mixed"),
    ],
)
def test_float16_is_chosen_only_where_it_is_fast_and_safe(
    capability, changes, model_type, precision, data, monkeypatch
):
    pose(monkeypatch, capability)
    setup = prepare(tiny(data, precision="auto", compile=False, **changes))
    setup.start = model_type and SimpleNamespace(origin=SimpleNamespace(model_type=model_type))
    assert choices.choose(setup, CUDA).precision == precision


def test_a_long_run_without_a_compiler_goes_on_with_a_notice(data, monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    compiling.notice.cache_clear()
    assert not choices.choose(prepare(tiny(data, steps=10**7)), CUDA).compile
    assert len(caplog.records) == 1 and "could not be compiled" in caplog.text


@pytest.mark.parametrize("beyond", [{"precision": "64-true"}, {"devices": 2}, {"strategy": "fsdp"}])
def test_a_mac_gets_its_gpu_unless_the_run_needs_what_it_lacks(beyond, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choices.pick_device(Train()) == torch.device("mps", 0)
    assert choices.count_devices(Train()) == (1, 1)
    assert choices.pick_device(Train(**beyond)) == torch.device("cpu")
    with pytest.raises(TzooError, match="Apple's GPU has no"):
        choices.pick_device(Train(accelerator="mps", **beyond))
