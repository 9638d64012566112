from typing import ClassVar

import torch
from torch import Tensor

from tzoo.blocks.limits import Count
from tzoo.blocks.patterns.dense import Dense
from tzoo.ops.exporting import is_exporting


class TopK(Dense):
    """Each query keeps only its strongest keys (Zhao et al., 2019).

    It saves no computation: every score is computed to find the strongest, so it is slower than
    dense attention and keeps the whole cache. What it changes is that weak keys get no weight at
    all. Each head chooses for itself, by the scores with any position bias added.
    """

    reads_scores: ClassVar[bool] = True

    k: Count = 8
    """Keys that a query keeps, besides any global tokens."""

    def keeps(self, scores: Tensor) -> Tensor:
        keys = scores.shape[-1]  # in an export, `min` would fix the length
        count = torch.sym_min(self.k, keys) if is_exporting() else min(self.k, keys)
        strongest = scores.topk(count, sorted=False).indices
        return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, strongest, True)
