import gc
import weakref

import pytest
import torch

from tzoo.ops.cpu_graphs import record
from tzoo.ops.tokens import readable


def views(x, index):
    first, second = (x * 2)[1:].transpose(0, 1).chunk(2)
    return first.flatten() + second.reshape(-1)


def writes(x, index):
    y = x.clone()
    y[0] = x[1]
    y[:, 1:].mul_(3).unsqueeze_(0)
    x[2].add_(1)
    return y[None].squeeze_(0).T


def indexed_by_a_tensor(x, index):
    return (x + 1)[index] * x[index, :2].sum()


def several_results(x, index):
    best, place = x.max(-1)
    return torch.cat([best.to(x.dtype), place.float(), x.abs().view(torch.int32)[0] % 5])


@pytest.mark.parametrize("function", [views, writes, indexed_by_a_tensor, several_results])
@torch.inference_mode()
def test_a_replay_does_with_new_values_what_the_function_does(function):
    x, index = torch.randn(3, 4), torch.tensor(0)
    _, replay = record(lambda: function(x, index))
    for place in (1, 2):
        other = x.normal_().clone()
        index.fill_(place)
        assert torch.equal(replay(), function(other, index))
        assert torch.equal(x, other)


@pytest.mark.parametrize("read", [bool, float, torch.Tensor.tolist])
def test_a_function_that_reads_a_value_has_no_replay(read):
    x = torch.ones(())
    result, replay = record(lambda: x + read(x))
    assert result == 2
    assert replay is None


def test_blocks_take_their_general_path_only_while_recorded():
    x, seen = torch.ones(1), []
    record(lambda: seen.append(readable(x)) or x + 1)
    assert [*seen, readable(x)] == [False, True]


def test_the_tensors_of_a_replay_are_freed_with_it():
    held = [torch.ones(3)]
    alive = weakref.ref(held[0])
    gc.disable()
    try:
        result, replay = record(lambda: held.pop() * 2)
        assert alive() is not None
        del result, replay
        assert alive() is None
    finally:
        gc.enable()
