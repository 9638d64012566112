"""Blocks with one deliberate fault each, of the kinds that are made by accident."""

import torch
from torch import nn

from tzoo.blocks.feedforward import FeedForward
from tzoo.blocks.mixer import Mixer
from tzoo.blocks.mixer.linear_attention import Kernelized, LinearAttention
from tzoo.blocks.norms import Norm
from tzoo.blocks.patterns.base import Pattern
from tzoo.blocks.patterns.sliding_window import SlidingWindow
from tzoo.blocks.positions.base import Position
from tzoo.blocks.stems import Stem


class Wrapped(nn.Module):
    """A linear map of `change(module, x, context)`."""

    def __init__(self, dim, change):
        super().__init__()
        self.map, self.change = nn.Linear(dim, dim), change

    def forward(self, x, context=None):
        return self.map(self.change(self, x, context))


class PeeksAhead(SlidingWindow):
    def lookahead(self, q):
        return torch.ones_like(q.position)


class ChunksByLength(Pattern):
    """Later tokens move the borders, as when LSH sorts and chunks."""

    reads_content = True

    def mark(self, tokens, causal, keys):
        return tokens.marked(rank=keys[..., 0].argsort().argsort())

    def allows(self, q, k, causal):
        return q["rank"] // 4 == k["rank"] // 4


class OffByOne(Pattern):
    window: int = 256

    def allows(self, q, k, causal):
        return (q.position - k.position).abs() <= self.window

    def reach(self, causal):
        return self.window - 1


class WrongSpans(SlidingWindow):
    def spans(self, q, causal):
        return [(-self.reach(causal), 0)]


class CountsColumns(Pattern):
    """Reads where a token lies in the batch, not in its document."""

    def mark(self, tokens, causal, keys):
        return tokens.marked(column=torch.arange(len(tokens)).view(1, 1, -1))

    def allows(self, q, k, causal):
        return q["column"] // 4 == k["column"] // 4


class Forgetful(Kernelized):
    def forward(self, x, context):
        old = dict(context.cache.states) if context.cache else {}
        output = super().forward(x, context)
        if context.cache:
            context.cache.states |= old
        return output


class StaleCache(LinearAttention):
    def build(self, stack):
        return Forgetful(self, stack)


class IgnoresDocuments(Mixer):
    subquadratic = property(lambda self: False)

    def build(self, stack):
        return Wrapped(stack.dim, lambda _, x, c: (x * c.tokens.real[:, 0, :, None]).cumsum(1))


class ClaimsTooMuch(Pattern):
    subquadratic = property(lambda self: True)

    def allows(self, q, k, causal):
        return (q.position - k.position).abs() < 8


class HidesAllPairs(Mixer):
    subquadratic = property(lambda self: True)

    def build(self, stack):
        attend = nn.functional.scaled_dot_product_attention
        return Wrapped(stack.dim, lambda _, x, c: attend(*[x[:, None]] * 3)[:, 0])


class Unused(FeedForward):
    def build(self, stack):
        module = Wrapped(stack.dim, lambda _, x, c: x)
        module.spare = nn.Parameter(torch.ones(1))
        return module


class Silenced(FeedForward):
    def build(self, stack):
        module = Wrapped(stack.dim, lambda module, x, c: x + module.gain.round())
        module.gain = nn.Parameter(torch.ones(1))
        return module


class CountsCalls(FeedForward):
    """It warms up by its own calls, of which recomputing makes twice as many."""

    def build(self, stack):
        def warmed(module, x, context):
            module.calls += module.training
            return x * module.calls

        module = Wrapped(stack.dim, warmed)
        module.calls = 1
        return module


class Unsaved(FeedForward):
    def build(self, stack):
        order = torch.randperm(stack.dim)
        return Wrapped(stack.dim, lambda _, x, c: x[..., order])


class Cancels(FeedForward):
    def build(self, stack):
        return Wrapped(stack.dim, lambda _, x, c: (x + 1000) - 1000)


class CompilesOtherwise(FeedForward):
    def build(self, stack):
        return Wrapped(stack.dim, lambda _, x, c: -x if torch.compiler.is_compiling() else x)


class Raises(FeedForward):
    def build(self, stack):
        return Wrapped(stack.dim, lambda _, x, c: x * [1, 1, 1, 1][x.shape[1] - 1])


class OverTheBatch(Norm):
    def build(self, dim, bias):
        return Wrapped(dim, lambda module, x, c: x - x.mean((0, 1)) * module.training)


class BatchNormStem(Stem):
    def build(self, channels, patch_size, dim):
        layers = nn.Conv2d(channels, dim, patch_size, patch_size), nn.BatchNorm2d(dim)
        return nn.Sequential(*layers, nn.Flatten(2), Wrapped(dim, lambda _, x, c: x.mT))


class RoundedAngles(Position):
    def modules(self, encoder):
        holder = nn.Module()
        holder.register_buffer("rates", torch.tensor([1.0, 0.001]))
        return {"holder": holder}

    def angles(self, tokens, encoder):
        return tokens.position[..., None] * encoder.holder.rates
