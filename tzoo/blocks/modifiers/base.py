from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from torch import nn

from tzoo.blocks.layer_options import LayerOptions
from tzoo.blocks.seeding import seeded
from tzoo.core.options import Part

BRANCHES = ("attention", "cross_attention", "feedforward")
BRANCH_POINTS = tuple(f"{branch}_{side}" for branch in BRANCHES for side in ("input", "output"))
ATTENTION_POINTS = ("qkv", "scores", "sinks", "heads")


class Modifier(Part, ABC):
    """Acts at its `points`, in each layer that has them. Its module is called as follows.

    | point | call |
    | `attention_input`, `feedforward_output`, ... | `(x, context) -> x` |
    | `qkv` | `(q, k, v, context) -> (q, k, v)`, before `qk_norm`, rotation and the cache |
    | `scores` | `(scores, q, k, head) -> scores`, elementwise, where `q` and `k` are `Tokens` |
    | `sinks` | `() -> logits` of shape (heads,), which join the softmax and have no value |
    | `heads` | `(heads, x, context) -> heads`, where `x` is the attention's input |
    """

    kind: ClassVar[str] = "modifier"
    points: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def build(self, stack: LayerOptions, point: str) -> nn.Module | None:
        """The module for one point of one layer, or None to leave that layer as it is."""

    def conflict(self, stack: LayerOptions) -> str | None:
        """Why it has no meaning in such a stack, if so. The config is then refused."""
        return None


def module_name(modifier: Modifier) -> str:
    return modifier.entry().name.replace(".", "_")


def attach_modifiers(
    owner: nn.Module, stack: LayerOptions, points: Iterable[str], attribute: str = "modifiers"
) -> dict[str, tuple[nn.Module, ...]]:
    """Builds the stack's modifiers into `owner`, and gives those at each point in their order.

    Weights are named by point and modifier, so they keep their names beside other modifiers.
    """
    built: dict[str, dict[str, nn.Module]] = {point: {} for point in points}
    for point, modules in built.items():
        for modifier in (each for each in stack.modifiers if point in each.points):
            name = module_name(modifier)
            while name in modules or hasattr(nn.ModuleDict, name):
                name += "_"
            with seeded(f"{point}.{name}"):
                if (module := modifier.build(stack, point)) is not None:
                    modules[name] = module
    if used := {point: nn.ModuleDict(modules) for point, modules in built.items() if modules}:
        owner.add_module(attribute, nn.ModuleDict(used))
    return {point: tuple(modules.values()) for point, modules in built.items()}
