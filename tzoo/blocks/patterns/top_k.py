from typing import ClassVar

import torch
from torch import Tensor

from tzoo.blocks.limits import Count
from tzoo.blocks.patterns.dense import Dense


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
        strongest = scores.topk(torch.sym_min(self.k, scores.shape[-1]), sorted=False).indices
        return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, strongest, True)
