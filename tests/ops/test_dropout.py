import pytest
import torch
from scipy.stats import binomtest

from tzoo.ops.dropout import keep_mask


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.3, 0.5, 0.999])
def test_a_rate_between_two_levels_of_a_byte_is_met(rate):
    like = torch.empty(4099)
    dropped = sum(int((keep_mask(seed, like, rate) == 0).sum()) for seed in range(1000))
    assert binomtest(dropped, 1000 * len(like), rate).pvalue > 1e-3


@pytest.mark.parametrize("distance", [1, 8, 4096])
def test_values_are_dropped_independently(distance):
    mask = keep_mask(0, torch.empty(2**21), 0.1)
    correlation = torch.corrcoef(torch.stack([mask[distance:], mask[:-distance]]))[0, 1]
    assert abs(correlation) < 4 / len(mask) ** 0.5
