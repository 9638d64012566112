"""The one Block and the one Stack that serve every family."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor, nn

from tzoo.blocks.attention import Attention, CrossAttention
from tzoo.blocks.cache import Cache, Memory
from tzoo.blocks.context import AuxLoss, Context, call, is_large, rows_that_repay
from tzoo.blocks.dropout import Dropout
from tzoo.blocks.feedforward import FeedForward
from tzoo.blocks.hooks import Hooks, through, under
from tzoo.blocks.mixer import Mixer
from tzoo.blocks.options import StackOptions
from tzoo.blocks.positions.base import Site
from tzoo.blocks.tokens import Tokens
from tzoo.ops.hardware import compute_dtype


class Block(nn.Module):
    """Self-attention, cross-attention if any, and a feed-forward, each on a residual branch."""

    def __init__(
        self, options: StackOptions, mixer: Mixer, feedforward: FeedForward, cross: bool
    ) -> None:
        super().__init__()
        self.pre_norm = options.norm_position == "pre"
        self.cross = cross
        self.compiled = False
        self.attention_norm = options.norm.build(options.dim, options.bias)
        self.attention = mixer.build(options)
        if cross:
            self.cross_attention_norm = options.norm.build(options.dim, options.bias)
            self.cross_attention = CrossAttention(options)
        self.feedforward_norm = options.norm.build(options.dim, options.bias)
        self.feedforward = feedforward.build(options)
        # By its own class's word: a subclass may do more than its base.
        self.tokenwise_feedforward = vars(type(self.feedforward)).get("tokenwise", False)
        self.dropout = Dropout(options.dropout)

    def forward(self, x: Tensor, context: Context, survival: Tensor | None = None) -> Tensor:
        # Evaluation and decoding meet many shapes and few steps: compiling would not repay itself.
        if self.compiled and self.training:
            context.eagerly = _uncompiled_call()
            return _compiled_branches()(self, x, context, survival)
        return self.branches(x, context, survival)

    def branches(self, x: Tensor, context: Context, survival: Tensor | None) -> Tensor:
        """`survival` scales each branch for each example: (3, batch, 1, 1)."""
        update = self.attention(self.enter(x, self.attention_norm), context)
        x = self.leave(x, update, self.attention_norm, survival, 0)
        if self.cross:
            update = self.cross_attention(self.enter(x, self.cross_attention_norm), context)
            x = self.leave(x, update, self.cross_attention_norm, survival, 1)
        entering, feedforward = self.enter(x, self.feedforward_norm), self.feedforward
        if self.tokenwise_feedforward:
            update = context.tokenwise(feedforward, entering, context, mixed=True)
        else:
            update = feedforward(entering, context)
        return self.leave(x, update, self.feedforward_norm, survival, 2)

    def enter(self, x: Tensor, norm: nn.Module) -> Tensor:
        return (norm(x) if self.pre_norm else x).to(compute_dtype(x))

    def leave(
        self, x: Tensor, update: Tensor, norm: nn.Module, survival: Tensor | None, branch: int
    ) -> Tensor:
        if self.training:
            update = self.dropout(update if survival is None else update * survival[branch])
        return x + update if self.pre_norm else norm(x + update)


class Stack(nn.Module):
    def __init__(self, options: StackOptions, position: Site, cross: bool = False) -> None:
        super().__init__()
        self.options = options
        self.position = position
        self.hooks: Hooks = {}
        self.skips_padding = False
        """Linear maps read the real tokens only, which changes the outputs at padding."""
        parts = zip(
            options.cycled(options.attention), options.cycled(options.feedforward), strict=True
        )
        self.blocks = nn.ModuleList(Block(options, *pair, cross=cross) for pair in parts)
        final = options.norm_position == "pre" if options.final_norm is None else options.final_norm
        self.norm = options.norm.build(options.dim, options.bias) if final else nn.Identity()

    def forward(
        self,
        x: Tensor,
        tokens: Tokens,
        cache: Cache | None = None,
        memory: Memory | None = None,
        aux_losses: list[AuxLoss] | None = None,
        read: Tensor | None = None,
    ) -> Tensor:
        """If only the real tokens `read` will be used, the others may be left unfinished."""
        context = Context(x, tokens, self.position, cache, memory, aux_losses)
        if read is not None and not (is_large(x) and self._may_skip_tokens()):
            read = None
        # Compiled blocks would meet a new number of rows at each step.
        if self.skips_padding or (read is not None and x.is_cpu and not self.blocks[0].compiled):
            context.skip_padding(x)
        last_rows = None if read is None else rows_that_repay(x, read)
        blocks, hooks = list(self.blocks), self.hooks
        if "mask" in hooks:
            hooks["mask"](tokens.real[:, 0].expand(x.shape[:2]))
        x = through(hooks, "embedding", x)
        for layer in range(self.options.depth):
            context.layer = layer
            own = context.hooked(under(hooks, f"{layer}.")) if hooks else context
            if layer == self.options.depth - 1 and last_rows is not None:
                own = context.last(last_rows)
            x = blocks[self.options.block_of(layer)](x, own, self._survival(layer, x))
            x = through(own.hooks, "hidden", x)
        return through(hooks, "output", self.norm(x))

    def points(self) -> Iterator[str]:
        """The names of the values that hooks can be set on, in the order of a call."""
        yield from ("mask", "embedding")
        for layer in range(self.options.depth):
            for module in self.blocks[self.options.block_of(layer)].children():
                if isinstance(module, Attention):
                    yield from (f"{layer}.{module.name}.{point}" for point in module.points)
            yield f"{layer}.hidden"
        yield "output"

    def _may_skip_tokens(self) -> bool:
        """An auxiliary loss counts all tokens, and a hook or a user's module may look at any."""
        if self.hooks or any(part.couples_batch for part in self.options.feedforward):
            return False
        for module in self.modules():
            hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
            if not all(map(_is_ours, hooks)):
                return False
        return all(
            _is_ours(block.attention)
            and (_is_ours(block.feedforward) or block.tokenwise_feedforward)
            for block in self.blocks
        )

    def _survival(self, layer: int, x: Tensor) -> Tensor | None:
        """Stochastic depth (Huang et al., 2016), scaled so that evaluation needs no correction."""
        if not (self.training and self.options.stochastic_depth):
            return None
        chance = 1 - self.options.stochastic_depth * (layer + 1) / self.options.depth
        return x.new_empty(3, len(x), 1, 1).bernoulli_(chance) / chance


def _is_ours(code: object) -> bool:
    return getattr(code, "__module__", "").startswith("tzoo.")


@cache
def _compiled_branches() -> Callable[..., Tensor]:
    """All blocks share this code, so compiling takes the same time at any depth."""
    return torch._dynamo.config.patch(recompile_limit=64)(torch.compile(Block.branches))


@cache
def _uncompiled_call() -> Callable[..., Tensor]:
    return torch.compiler.disable(call)
