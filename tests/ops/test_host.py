"""The host's copies of a device's tensors, and its sums over ranks."""

import socket

import numpy as np
import pytest
import torch

from tests.simulated import CUDA, watch
from tzoo.ops import host_sums
from tzoo.ops.host import is_on_host, on_host, upload


@pytest.mark.simulated
def test_an_upload_is_read_again_for_free_until_it_changes():
    with watch() as seen:
        x = upload(torch.arange(4), CUDA)
        assert x.is_cuda and on_host(x).tolist() == [0, 1, 2, 3]
        assert not seen.syncs
        x[0].add_(7)
        assert on_host(x).tolist() == [7, 1, 2, 3]
    assert seen.syncs.total() == 1


@pytest.mark.simulated
def test_a_loader_may_fill_its_buffer_again_after_an_upload():
    buffer = np.arange(4)
    x = upload(torch.from_numpy(buffer), CUDA)
    buffer[:] = 0
    assert is_on_host(x) and on_host(x).tolist() == x.tolist() == [0, 1, 2, 3]


def test_a_change_in_inference_mode_ends_the_hosts_copy():
    with torch.inference_mode():  # which the simulated device lacks
        x = upload(torch.arange(4), torch.device("meta"))
        assert is_on_host(x)
        x[2:] = 0
        assert not is_on_host(x)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("other", "address", "interface", "by_gloo"),
    [
        ("here", "127.0.1.1", None, True),
        ("there", "192.0.2.1", None, True),
        ("there", "127.0.1.1", "eth0", True),
        ("there", "127.0.1.1", None, False),
    ],
)
def test_gloo_runs_beside_nccl_only_where_it_can_connect(
    other, address, interface, by_gloo, monkeypatch
):
    calls = []

    def gather(nodes, own):
        nodes[:] = own, (other, own[1])

    def double(tensor, group):
        calls.append((group, tensor.mul_(2).device.type))

    job = {"get_backend": "nccl", "get_world_size": 2, "get_rank": 1, "new_group": "gloo"}
    for name, value in job.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value, **_: value)
    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    monkeypatch.setattr(torch.distributed, "all_reduce", double)
    monkeypatch.setattr(socket, "gethostname", lambda: "here")
    monkeypatch.setattr(socket, "gethostbyname", lambda name: address)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    if interface:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface)
    own = torch.tensor([3])
    total = host_sums.summed_over_ranks(own)
    assert total.is_cpu and (total.item(), own.item()) == (6, 3)
    assert calls == [("gloo", "cpu") if by_gloo else (None, "cuda")]
