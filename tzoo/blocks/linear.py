"""The linear map that every block uses."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from tzoo.ops.linear import linear


class Linear(nn.Linear):
    """`outputs` may list several maps that are computed as one, such as q, k and v.

    `ends_branch` tells initialization that the output joins the residual stream.
    """

    def __init__(
        self, inputs: int, outputs: int | list[int], bias: bool = True, ends_branch: bool = False
    ) -> None:
        sections = (outputs,) if isinstance(outputs, int) else tuple(outputs)
        super().__init__(inputs, sum(sections), bias)
        self.sections, self.ends_branch = sections, ends_branch

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def adopt_plain_maps(module: nn.Module) -> None:
    """Makes each plain `nn.Linear` inside a `Linear`, so that all blocks get the fast products."""
    for inner in module.modules():
        if type(inner) is nn.Linear:  # a subclass has a forward of its own
            inner.__class__ = Linear
            vars(inner).setdefault("ends_branch", False)
            vars(inner)["sections"] = (inner.out_features,)


def mark_branch_end(branch: nn.Module, dim: int, run: Callable[[], object] | None = None) -> None:
    """Finds the map whose output joins the residual stream, unless one says that it does.

    That is the last map to `dim` channels that `run` calls, or else the last one that was made.
    """
    maps = [it for it in branch.modules() if isinstance(it, nn.Linear) and it.out_features == dim]
    if not maps or any(getattr(it, "ends_branch", False) for it in maps):
        return
    called: list[nn.Module] = []
    if run and len(maps) > 1 and not maps[0].weight.is_meta:
        with ExitStack() as undo, torch.no_grad():
            for it in maps:
                undo.enter_context(it.register_forward_hook(lambda it, *_: called.append(it)))
            try:
                with evaluating(branch):
                    run()
            except (
                Exception
            ):  # it may take only inputs of its own shape; a real call reports faults
                called.clear()
    vars((called or maps)[-1])["ends_branch"] = True


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Puts a module in eval mode, and then each of its parts back in the mode that it had."""
    modes = [(inner, inner.training) for inner in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for inner, training in modes:
            inner.training = training
