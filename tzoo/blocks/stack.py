"""The stack of layers that serves every family."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tzoo.blocks import skipping, trial
from tzoo.blocks.cache import Cache, Memory
from tzoo.blocks.context import AuxLoss, Context
from tzoo.blocks.hooks import Hooks, through, under
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.linear import adopt_plain_maps, evaluating, mark_branch_end
from tzoo.blocks.options import StackOptions
from tzoo.blocks.planning import CallPlan
from tzoo.blocks.positions.base import PositionEncoder
from tzoo.blocks.seeding import seeded
from tzoo.ops.hardware import compute_dtype
from tzoo.ops.host import upload
from tzoo.ops.tokens import Tokens, readable

_TRIAL_LENGTH = 7


class Stack(nn.Module):
    """Layers and a final norm, from (batch, length, dim) to the same."""

    blocks: Any
    """An `nn.ModuleList` of the distinct layers. With `layer_groups`, each runs several times."""

    def __init__(
        self, options: StackOptions, position: PositionEncoder, cross: bool = False
    ) -> None:
        super().__init__()
        self.options = options
        self.position = position
        self.hooks: Hooks = {}
        self.skips_padding = False
        """Linear maps read the real tokens only, which changes the outputs at padding."""
        self._first_shape: torch.Size | None = None
        how = position.causal, cross, position.max_length
        layers = [options.at_layer(n, *how) for n in range(options.depth)]
        self._block_of = [options.block_of(n) for n in range(options.depth)]
        self._scheme_of = [options.distinct_positions.index(it.position) for it in layers]
        self.blocks = nn.ModuleList()
        with seeded("stack"):
            for layer in layers:
                if self._block_of[layer.layer] == len(self.blocks):
                    with seeded("layer"):
                        self.blocks.append(options.block.build(layer))
        mixers = (getattr(block.attention, "mixer", None) for block in self.blocks)
        masks = {id(mask): mask for it in mixers if (mask := getattr(it, "attention_mask", None))}
        self._static_masks = [mask for mask in masks.values() if not mask.reads_content]
        final = options.norm_position == "pre" if options.final_norm is None else options.final_norm
        self.norm = options.norm.build(options.dim, options.bias) if final else nn.Identity()
        if options.users_parts and not any(it.is_meta for it in self.parameters()):
            self._try_users_modules(layers)
        self._adopt_linear_maps()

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
        return self.run(x, self.plan(x, tokens, cache, memory, aux_losses, read))

    def run(self, x: Tensor, contexts: list[Context]) -> Tensor:
        """The loop over the layers. It reads no value on the host, so it compiles as one graph."""
        tokens, aux_losses = contexts[0].tokens, contexts[0].aux_losses
        blocks, hooks = list(self.blocks), self.hooks
        if "mask" in hooks:
            hooks["mask"](_real_tokens(tokens, len(x)))
        x = through(hooks, "embedding", x)
        state: dict[str, Tensor] = {}
        for block, context in zip(self._block_of, contexts, strict=True):
            if state:
                context = context.replace(state=state)
            if aux_losses is not None:  # or a checkpointed layer would add its losses twice
                context = context.replace(aux_losses=[])
            x = blocks[block](x, context)
            x = through(context.hooks, "hidden", x)
            if context.passed:
                state = state | context.passed
                context.passed.clear()  # or a checkpointed layer's graph would keep itself alive
            if aux_losses is not None and context.aux_losses:
                aux_losses.extend(context.aux_losses)
                context.aux_losses.clear()
        return through(hooks, "output", self.norm(x))

    def plan(
        self,
        x: Tensor,
        tokens: Tokens,
        cache: Cache | None = None,
        memory: Memory | None = None,
        aux_losses: list[AuxLoss] | None = None,
        read: Tensor | None = None,
    ) -> list[Context]:
        """Each layer's context, with all that the tokens alone decide worked out beforehand."""
        position, hooks = self.position, self.hooks
        compiled, causal = self.blocks[0].compiler is not None, position.causal
        planned = CallPlan(tokens, causal, cache, memory, self._is_steady(x))
        for mask in self._static_masks:
            planned.attention(mask)
        real_rows, read_rows = self._needed_rows(x, tokens, read, compiled)
        shared = {
            **{"tokens": tokens, "causal": causal, "cache": cache, "memory": memory},
            **{"aux_losses": aux_losses, "planned": planned, "hooks": hooks, "state": {}},
            **{"real_rows": real_rows, "read_rows": real_rows, "keep_rate": None},
        }
        dtype = compute_dtype(x)
        by_scheme = [
            shared
            | {
                "position": it,
                "rotation": it.rotation(tokens, dtype),
                "bias": it.score_bias(x.device),
            }
            for it in position.each()
        ]
        contexts = [
            Context(by_scheme[scheme], layer=layer, passed={})
            for layer, scheme in enumerate(self._scheme_of)
        ]
        if hooks:
            contexts = [it.replace(hooks=under(hooks, f"{it.layer}.")) for it in contexts]
        if self.training and (rate := self.options.stochastic_depth):
            # Tensors, since a compiled layer would be compiled again for each Python number.
            kept = 1 - rate * torch.arange(1, len(contexts) + 1, device=x.device) / len(contexts)
            contexts = [it.replace(keep_rate=kept[it.layer].clone()) for it in contexts]
        if read_rows is not None:
            contexts[-1] = contexts[-1].replace(read_rows=read_rows)
        if compiled and self.training and readable(x):
            for block, context in zip(self._block_of, contexts, strict=True):
                self.blocks[block].plan_ahead(x, context)
        return contexts

    def points(self) -> Iterator[str]:
        """The names of the values that hooks can be set on, in the order of a call."""
        yield from ("mask", "embedding")
        for layer, index in enumerate(self._block_of):
            block = self.blocks[index]
            for name in block.branch_names:
                points = getattr(getattr(block, name), "recording_points", ())
                yield from (f"{layer}.{name}.{point}" for point in points)
            yield f"{layer}.hidden"
        yield "output"

    def _is_steady(self, x: Tensor) -> bool:
        """Whether `x` has the shape of the first batch that a GPU trained on."""
        if not (x.is_cuda and self.training and torch.is_grad_enabled() and readable(x)):
            return False
        self._first_shape = self._first_shape or x.shape
        return x.shape == self._first_shape

    def _needed_rows(
        self, x: Tensor, tokens: Tokens, read: Tensor | None, compiled: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """The tokens that every layer computes, and those that the last does. None means all."""
        if read is not None and not (skipping.is_large(x) and self._may_skip_tokens()):
            read = None
        real_rows = read_rows = None
        # Compiled layers would meet a new number of rows at each step.
        skips_padding = self.skips_padding or (read is not None and x.is_cpu and not compiled)
        if skips_padding and tokens.layout is None and skipping.is_large(x):
            real_rows = skipping.rows_that_repay(x, tokens.host.real[:, 0])
        if read is not None and self.blocks[-1].ends_tokenwise:
            read_rows = skipping.rows_that_repay(x, read)
        return real_rows, read_rows

    def _may_skip_tokens(self) -> bool:
        """An auxiliary loss counts all tokens, and a hook or a user's module may look at any."""
        if self.hooks or any(part.counts_tokens for part in self.options.feedforward):
            return False
        return all(it.ignores_padding for it in self.blocks) and not skipping.is_watched(self)

    def _adopt_linear_maps(self) -> None:
        """Gives plain `nn.Linear`s the fast product and the depth-scaled initialization."""
        adopt_plain_maps(self.blocks)
        for index, block in enumerate(self.blocks):
            for branch in (block.attention, block.feedforward):
                run = partial(self._try_out, branch, self._block_of.index(index))
                mark_branch_end(branch, self.options.dim, run)

    def _try_out(self, branch: nn.Module, layer: int) -> None:
        x, tokens = self._trial_input()
        branch(x, self.plan(x, tokens)[layer])

    def _try_users_modules(self, layers: list[LayerOptions]) -> None:
        firsts = (layers[self._block_of.index(index)] for index in range(len(self.blocks)))
        watched = [
            it
            for pair in zip(self.blocks, firsts, strict=True)
            for it in trial.users_modules(*pair)
        ]
        if watched:
            with seeded("trial"), evaluating(self):
                x, tokens = self._trial_input()
                x = torch.randn_like(x)
                trial.try_out(watched, partial(self, x, tokens, memory=Memory(x, tokens)))

    def _trial_input(self) -> tuple[Tensor, Tokens]:
        """A short text, or a whole image, since a module may take only that many patches."""
        longest = self.position.max_length
        length = longest if self.position.grid else min(longest, _TRIAL_LENGTH)
        x = torch.zeros(1, length, self.options.dim)
        tokens = Tokens.run(length, x.device)
        if self.position.grid:
            tokens = tokens.marked(row=0 * tokens.position, column=tokens.position)
            tokens = replace(tokens, layout=(tokens.layout, length))  # plans are cached by it
        return x, tokens


def _real_tokens(tokens: Tokens, rows: int) -> Tensor:
    """(rows, length), with the host's copy where it has the tokens, so that it can count them."""
    real = (tokens.host if tokens.is_on_host else tokens).real[:, 0].expand(rows, -1)
    return upload(real, tokens.position.device)
