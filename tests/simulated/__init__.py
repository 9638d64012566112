"""A simulated CUDA device: tensors say `cuda` and hold their values on the CPU.

A test marked `simulated` runs in a process that has this device, posing as the `card` fixture:

    @pytest.mark.simulated
    @pytest.mark.parametrize("card", ["T4", "H100"])  # an H100 if left out
    def test_nothing_waits(card):
        model = tzoo.build("decoder", vocab_size=8).cuda()
        ids = upload(torch.randint(8, (2, 16)), CUDA)
        with watch() as seen:
            model(ids).sum().backward()
        assert not seen.syncs

Autocast, autograd and the choice of an attention backend are torch's own CUDA code. The kernels are
stand-ins, `torch.compile` changes nothing, and no time that is measured here means anything.
"""

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated.cards import CARDS
from tests.simulated.watching import watch

__all__ = ["CARDS", "CUDA", "watch", "without_the_device"]

CUDA = torch.device("cuda", 0)
without_the_device = _disable_current_modes
"""For work on the CPU alone, which the simulation would make several times slower."""
