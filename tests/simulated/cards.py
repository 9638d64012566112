"""The cards that the device can pose as."""

from typing import NamedTuple

import torch


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int


CARDS = {
    "V100": Card("Tesla V100-SXM2-16GB", (7, 0), 16 * 2**30),
    "T4": Card("Tesla T4", (7, 5), 15 * 2**30),
    "A100": Card("NVIDIA A100-SXM4-40GB", (8, 0), 40 * 2**30),
    "H100": Card("NVIDIA H100 80GB HBM3", (9, 0), 80 * 2**30),
}


def capability():
    return torch.cuda.get_device_capability()
