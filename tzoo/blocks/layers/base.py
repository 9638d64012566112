from abc import ABC, abstractmethod
from itertools import compress
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tzoo.blocks.attention import CrossAttention
from tzoo.blocks.context import Context
from tzoo.blocks.declarations import declares
from tzoo.blocks.dropout import Dropout
from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.modifiers.base import BRANCHES, attach_modifiers
from tzoo.blocks.seeding import seeded
from tzoo.core.options import Part
from tzoo.ops.compiling import Compiler
from tzoo.ops.hardware import compute_dtype


class Layer(nn.Module, ABC):
    """A layer's branches, each with a norm and its modifiers. A subclass says how they combine.

    If nothing but its branches mixes tokens, it should set `tokenwise = True` on its class.
    """

    attention: nn.Module
    feedforward: nn.Module

    def __init__(self, stack: LayerOptions) -> None:
        super().__init__()
        self.cross = stack.cross
        self.compiler: Compiler | None = None
        present = True, stack.cross, not stack.feedforward_part.absent
        self.branch_names = tuple(compress(BRANCHES, present))
        builders = stack.mixer.build, CrossAttention, stack.feedforward_part.build
        for name, build in zip(BRANCHES, builders, strict=True):
            if name in self.branch_names:
                self.add_module(f"{name}_norm", stack.norm.build(stack.dim, stack.bias))
            if name != "cross_attention" or stack.cross:
                with seeded(name):
                    self.add_module(name, build(stack))
        self.dropout = Dropout(stack.dropout)
        self.branch_scale = stack.parametrization.branch_scale(stack.depth)
        points = [f"{name}_{side}" for name in self.branch_names for side in ("input", "output")]
        at = attach_modifiers(self, stack, points)
        self.before = {name: at[f"{name}_input"] for name in self.branch_names}
        self.after = {name: at[f"{name}_output"] for name in self.branch_names}
        self._tokenwise_feedforward = declares(self.feedforward, "tokenwise")
        self._mixer_skips_unread = declares(self.attention, "ends_tokenwise")
        self._may_reread = {
            "attention": not getattr(self.attention, "keeps_cache", False),
            "cross_attention": False,
            "feedforward": not self._tokenwise_feedforward,
        }

    @abstractmethod
    def branches(self, x: Tensor, context: Context) -> Tensor:
        """The layer's output for the residual stream `x`, of shape (batch, length, dim)."""

    def forward(self, x: Tensor, context: Context) -> Tensor:
        # Evaluation and decoding meet many shapes and few steps: compiling would not repay itself.
        if self.compiler and self.training and not torch.compiler.is_compiling():
            return self.compiler(type(self).branches, self, x, context)
        return self.branches(x, context)

    def compile_with(self, compiler: Compiler) -> None:
        self.compiler = compiler
        self._planners: list[Any] = [it for it in self.modules() if hasattr(it, "plan_call")]

    def plan_ahead(self, x: Tensor, context: Context) -> None:
        """Lets each module with a `plan_call` do on the host what would cut the compiled graph."""
        for module in self._planners:
            module.plan_call(x, context)

    def norm(self, name: str) -> nn.Module:
        """The norm of a branch."""
        return self._modules[f"{name}_norm"]  # type: ignore[return-value]

    def branch(
        self, name: str, x: Tensor, context: Context, output_norm: nn.Module | None = None
    ) -> Tensor:
        """Runs one of `branch_names` and any `output_norm`, between the branch's modifiers."""
        for modifier in self.before[name]:
            x = _modified(modifier, x, context)
        module: Any = self._modules[name]  # `getattr` takes a microsecond, which decoding notices
        x = x.to(compute_dtype(x))
        if name == "attention" and context.read_rows is not None and not self._mixer_skips_unread:
            # A custom mixer may mix tokens after its output map, so none is skipped.
            context = context.replace(read_rows=context.real_rows)
        if name == "feedforward" and self._tokenwise_feedforward:
            x = context.tokenwise(module, x, context, only_read_tokens=True)
        elif context.cache and self._may_reread[name]:
            undeclared = name == "feedforward" and not declares(module, "mixes_tokens")
            x = context.decode(module, x, may_be_tokenwise=undeclared)
        else:
            x = module(x, context)
        if output_norm is not None:
            x = output_norm(x)
        for modifier in self.after[name]:
            x = _modified(modifier, x, context)
        return x

    def drop(self, update: Tensor, context: Context) -> Tensor:
        """What a branch adds, after muP's scale, stochastic depth and dropout."""
        if self.branch_scale != 1:
            update = update * self.branch_scale
        if not self.training:
            return update
        if (rate := context.keep_rate) is not None:
            kept = torch.rand(update.shape[0], 1, 1, device=update.device) < rate
            update = (update * (kept / rate)).to(update.dtype)
        return self.dropout(update)

    @property
    def ignores_padding(self) -> bool:
        """Whether its outputs stay as they are when the values at padding change."""
        return self._tokenwise_feedforward or declares(self.feedforward, "ignores_padding")

    @property
    def ends_tokenwise(self) -> bool:
        """Whether each token is on its own after the mixer, so that unread ones can be skipped."""
        later = [it for name, each in self.before.items() if name != "attention" for it in each]
        later += [it for each in self.after.values() for it in each]
        return all(declares(it, "tokenwise") for it in (self, self.feedforward, *later))


class Block(Part, ABC):
    """The topology of a layer."""

    kind: ClassVar[str] = "block"
    takes_norm_position: ClassVar[bool] = False
    """It reads `norm_position`. Otherwise `post` is refused."""

    @abstractmethod
    def build(self, stack: LayerOptions) -> Layer:
        """The layer with the index `stack.layer`."""

    def conflict(self, stack: LayerOptions) -> str | None:
        """Why it has no meaning in such a stack, if so. The config is then refused."""
        return None


def _modified(modifier: nn.Module, x: Tensor, context: Context) -> Tensor:
    if context.cache and not declares(modifier, "tokenwise"):
        return context.decode(modifier, x)
    return modifier(x, context)
