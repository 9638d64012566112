"""Logit filters for sampling: top-k, top-p, min-p, typical, epsilon and eta."""

import torch
from torch import Tensor

from tzoo.decoding.options import Generation

DEFAULT_TOP_K = 50


def filter_logits(scores: Tensor, options: Generation, fewest: int) -> Tensor:
    """Sets filtered tokens to minus infinity, applying the filters in `transformers`' order.

    Every rule leaves at least the `fewest` tokens that it ranks first.
    """
    top_k, size = DEFAULT_TOP_K if options.top_k is None else options.top_k, scores.shape[1]
    top_p, typical_p = (1 if p is None else p for p in (options.top_p, options.typical_p))
    floors = options.min_p or options.epsilon_cutoff or options.eta_cutoff
    if not (top_k or floors or top_p < 1 or typical_p < 1):
        return scores
    best, tokens = scores.topk(min(max(top_k or size, fewest), size))

    def without(barred: Tensor) -> Tensor:
        likeliest = best.topk(min(fewest, size)).indices
        return best.masked_fill(barred.scatter(1, likeliest, False), -torch.inf)

    if top_p < 1:
        best = without(best.softmax(-1).flip(-1).cumsum(-1).flip(-1) <= 1 - top_p)
    if options.min_p:
        shares = best.softmax(-1)
        best = without(shares < options.min_p * shares[:, :1])
    if typical_p < 1:
        best = best.masked_fill(_atypical(best, typical_p, fewest), -torch.inf)
    if options.epsilon_cutoff:
        best = without(best.softmax(-1) < options.epsilon_cutoff)
    if eta := options.eta_cutoff:
        best = without(best.softmax(-1) < (eta**0.5 * (-_entropy(best)).exp()).clamp(max=eta))
    return torch.full_like(scores, -torch.inf).scatter_(1, tokens, best)


def _atypical(scores: Tensor, mass: float, fewest: int) -> Tensor:
    """Locally typical sampling (Meister et al., 2023)."""
    distances = (scores.log_softmax(-1) + _entropy(scores)).abs()
    ranked, order = distances.sort()
    needed = (scores.softmax(-1).gather(1, order).cumsum(-1) < mass).sum(1, keepdim=True)
    return distances > ranked.gather(1, needed.clamp(min=fewest - 1).clamp(max=ranked.shape[1] - 1))


def _entropy(scores: Tensor) -> Tensor:
    return torch.special.entr(scores.softmax(-1)).sum(-1, keepdim=True)
