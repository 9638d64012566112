from abc import ABC, abstractmethod
from typing import ClassVar

from torch import nn

from tzoo.core.options import Part


class Norm(Part, ABC):
    kind: ClassVar[str] = "norm"
    adapter: ClassVar[str | None] = "tzoo.blocks.plain_parts:PlainNorm"

    @abstractmethod
    def build(self, dim: int, bias: bool) -> nn.Module:
        """A module from (..., dim) to (..., dim)."""
