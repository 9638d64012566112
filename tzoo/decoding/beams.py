"""Beam search on the device, with the rules for finishing and stopping of `transformers`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tzoo.decoding.options import Generation
from tzoo.decoding.prompts import PADDING, Prompts
from tzoo.decoding.rows import Rows
from tzoo.decoding.sampling import Draws, gumbel
from tzoo.decoding.scores import Processor, Rules, require_choice
from tzoo.models.base import Model


class Search:
    """The hypotheses of the prompts that are still in the batch. Tensors have a row for each."""

    def __init__(self, prompts: Prompts, options: Generation) -> None:
        self.options, self.width, count = options, options.beams, len(prompts.limits)
        self.exponent = 1 if options.length_penalty is None else options.length_penalty
        self.ends, self.limits = prompts.tensor(prompts.ends), prompts.tensor(prompts.limits)
        self.keys = Draws(prompts, options.seed, 1).keys() if options.samples else None
        one_beam = [[0] + [-torch.inf] * (self.width - 1)] * count
        self.totals = prompts.tensor(one_beam, torch.float32)
        """The log-probability of each beam's new tokens. The copies start as one beam."""
        self.scores = torch.full_like(self.totals, -torch.inf, dtype=prompts.widest)
        """Those of the finished hypotheses, best first, with the length penalty."""
        self.texts = self.limits.new_empty(count, self.width, 0)
        """Their tokens, and then `PADDING`."""
        self.done = torch.zeros_like(self.limits, dtype=torch.bool)
        self.best = torch.zeros_like(self.totals[:, 0])
        """The top total of the last step before it was done, for `require_choice`."""

    def step(self, scores: Tensor, written: Tensor) -> tuple[Tensor, Tensor]:
        """From each beam's log-probabilities and new tokens to the next tokens and parent rows."""
        width, length = self.width, written.shape[1] + 1
        totals, index = self._candidates(scores, length)
        self.best = self.best.where(self.done, totals[:, 0])
        vocabulary, limited = scores.shape[1], self.limits[:, None] <= length
        ended = ((index % vocabulary)[..., None] == self.ends).any(-1) | limited
        if not ended.is_cpu or ended.any():  # asking is free on a CPU, and most steps end nothing
            finished = totals.where(ended & ~self.done[:, None], -torch.inf)[:, :width]
            tokens, parents = _split(index[:, :width], vocabulary)
            texts = torch.cat([written[parents], tokens[..., None]], 2)
            self._record(self._penalized(finished, length), texts)
            ranks = ended.byte().argsort(dim=1, stable=True)
            totals = totals.masked_fill(ended, -torch.inf).gather(1, ranks)
            index = index.gather(1, ranks)
        totals, index = totals[:, :width], index[:, :width]
        self.done |= ~(totals[:, 0] + self.best).isfinite() | self._settled(totals, length)
        # A beam that is left over copies the best one, whose token is known to be allowed.
        index = index.where(totals > -torch.inf, index[:, :1])
        order = _in_parents_rows(index // vocabulary)
        self.totals = totals.gather(1, order)
        tokens, parents = _split(index.gather(1, order), vocabulary)
        return tokens.flatten(), parents.flatten()

    def results(self, rows: Tensor) -> list[list[list[int]]]:
        """The best hypotheses of these prompts. With too few, the last one is repeated."""
        count = (self.scores[rows] > -torch.inf).sum(1, keepdim=True)
        wanted = torch.arange(self.options.num_return_sequences, device=rows.device)
        texts = self.texts[rows[:, None], wanted.minimum(count - 1)].tolist()
        return [[[it for it in text if it != PADDING] for text in each] for each in texts]

    def keep(self, rows: Tensor) -> None:
        for name in ("limits", "keys", "totals", "scores", "texts", "done", "best"):
            if (values := getattr(self, name)) is not None:
                setattr(self, name, values[rows])

    def _candidates(self, scores: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Each prompt's best continuations, or as many drawn without replacement, best first."""
        joint = scores.add_(self.totals.view(-1, 1)).view(len(self.totals), -1)
        # Enough that `width` continue, even if every beam's best tokens are end tokens.
        count = min(self.width * max(2, 1 + len(self.ends)), joint.shape[1])
        if self.keys is None:
            return joint.topk(count)
        drawn = gumbel(self.keys, length, joint.shape[1]).add_(joint).topk(count).indices
        totals, order = joint.gather(1, drawn).sort(descending=True)
        return totals, drawn.gather(1, order)

    def _record(self, scores: Tensor, texts: Tensor) -> None:
        scores, order = torch.cat([self.scores, scores], 1).sort(stable=True, descending=True)
        earlier = F.pad(self.texts, (0, texts.shape[2] - self.texts.shape[2]), value=PADDING)
        texts = torch.cat([earlier, texts], 1)
        self.scores = scores[:, : self.width]
        self.texts = texts.gather(1, order[:, : self.width, None].expand(-1, -1, texts.shape[2]))

    def _settled(self, totals: Tensor, length: int) -> Tensor:
        stopping, worst = self.options.early_stopping, self.scores[:, -1]
        if stopping is True:
            return worst > -torch.inf
        longest = (
            self.limits.to(worst.dtype) if stopping == "never" and self.exponent > 0 else length
        )
        return self._penalized(totals[:, 0], longest) <= worst

    def _penalized(self, totals: Tensor, length: Tensor | int) -> Tensor:
        return totals.to(self.scores.dtype) / length**self.exponent


def search(
    model: Model, prompts: Prompts, options: Generation, processors: Sequence[Processor] = ()
) -> list[list[int]]:
    """The new tokens of each prompt's `num_return_sequences` best hypotheses."""
    width, found = options.beams, dict[int, list[list[int]]]()
    rows, rules = Rows(model, prompts, width, options), Rules(prompts, options, processors)
    state = Search(prompts, options)
    while True:
        scores = rules(rows.logits.log_softmax(-1), rows)
        if options.renormalize_logits:
            scores = scores.log_softmax(-1).masked_fill(scores == -torch.inf, -torch.inf)
        tokens, parents = state.step(scores, rows.new_tokens)
        going = None
        if rows.check_is_due(rules.read_on_host) and any(done := state.done.tolist()):
            ended = prompts.tensor([index for index, it in enumerate(done) if it])
            # Barring every token is no fault once a hypothesis has finished.
            excused = (state.best == -torch.inf) & (state.scores[:, 0] > -torch.inf)
            for best in state.best.masked_fill(excused, 0)[ended].tolist():
                require_choice(best)
            numbers = (it for it, over in zip(rows.prompt_of[::width], done, strict=True) if over)
            found.update(zip(numbers, state.results(ended), strict=True))
            if all(done):
                return [text for prompt in sorted(found) for text in found[prompt]]
            state.keep(prompts.tensor([index for index, it in enumerate(done) if not it]))
            going = [row for row in range(len(tokens)) if not done[row // width]]
        rows.advance(tokens, parents, going)


def _split(index: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """The token and the parent's row of each of (prompts, beams) continuations."""
    first_rows = torch.arange(0, index.numel(), index.shape[1], device=index.device)
    return index % vocabulary, index // vocabulary + first_rows[:, None]


def _in_parents_rows(parents: Tensor) -> Tensor:
    """An order of the beams in which each one's best child takes its row, and so its cache."""
    ranks = torch.arange(width := parents.shape[1], device=parents.device).expand_as(parents)
    heirs = torch.full_like(parents, width).scatter_reduce_(1, parents, ranks, "amin")
    others = (heirs.gather(1, parents) == ranks).byte().argsort(dim=1, stable=True)
    childless = heirs == width
    return others.gather(1, (childless.cumsum(1) - 1).clamp_(min=0)).where(childless, heirs)
