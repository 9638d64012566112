"""Muon (Jordan et al., 2024), with matrices of one shape orthogonalized together.

With several ranks, each matrix is orthogonalized by one of them.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from tzoo.ops.hardware import has_fast_bf16
from tzoo.ops.shards import is_sharded, local
from tzoo.training import dealing, ranks

# A quintic with the steepest slope at zero that keeps singular values near one.
_A, _B, _C = 3.4445, -4.7750, 2.0315
# Larger stacks save no more time, and would hold a second copy of a big model.
_STACK_VALUES = 2**24

Group = dict[str, Any]


def orthogonalize(matrices: Tensor, iterations: int) -> Tensor:
    """Brings the singular values of (count, rows, columns) near one; rows <= columns."""
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = matrices / norms.clamp(min=1e-7)
    if x.dtype == torch.float32 and has_fast_bf16(x.device):
        x = x.bfloat16()
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def _orthogonal_sections(sections: tuple[int, ...], iterations: int, updates: Tensor) -> Tensor:
    """Orthogonalizes, in place, each of the maps whose rows the stacked matrices fuse."""
    if not updates.numel():
        return updates
    equal, columns = len(set(sections)) == 1, updates.shape[-1]
    for part in [updates] if equal else updates.split(sections, dim=-2):
        rows = sections[0] if equal else part.shape[-2]
        matrices = part.reshape(-1, rows, columns)
        if rows > columns:
            turned = orthogonalize(matrices.mT, iterations).mT
            part.copy_(turned.reshape(part.shape)).mul_((rows / columns) ** 0.5)
        else:
            part.copy_(orthogonalize(matrices, iterations).reshape(part.shape))
    return updates


class MuonWithAdamW(torch.optim.Optimizer):
    """One optimizer, as Lightning wants: Muon for groups with `sections`, AdamW for the others."""

    _replicas = 1

    def __init__(self, groups: list[Group]) -> None:
        # With `fused`, load_state_dict puts step counts on the device, where the kernel reads them.
        super().__init__(groups, {"fused": True})

    def share_work(self) -> None:
        """Says that all ranks step together, with equal gradients for what is not sharded."""
        self._replicas = ranks.size()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            self._muon([group for group in self.param_groups if "sections" in group])
            for group in (group for group in self.param_groups if "sections" not in group):
                self._adamw(group)
        return loss

    def _muon(self, groups: list[Group]) -> None:
        """Matrices are stacked across groups, since each layer may have a rate of its own."""
        alike = defaultdict(list)
        for group in groups:
            for parameter, sections in zip(group["params"], group["sections"], strict=True):
                if parameter.grad is not None:
                    key = parameter.shape, tuple(sections), group["iterations"]
                    alike[key].append((parameter, group))
        for (shape, sections, iterations), members in alike.items():
            count = max(self._replicas, _STACK_VALUES // shape.numel())
            work = partial(_orthogonal_sections, sections, iterations)
            for start in range(0, len(members), count):
                self._update(members[start : start + count], work)

    def _update(self, alike: list[tuple[Any, Group]], work: dealing.Work) -> None:
        ahead = []
        for parameter, group in alike:
            state, momentum = self.state[parameter], group["momentum"]
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            gradient, mean = local(parameter.grad), local(state["momentum"])
            ahead.append(gradient.lerp(mean.lerp_(gradient, 1 - momentum), momentum))
        updates = self._dealt(work, alike[0][0])(torch.stack(ahead))
        for (parameter, group), update in zip(alike, updates, strict=True):
            if group["weight_decay"]:
                local(parameter).mul_(1 - group["lr"] * group["weight_decay"])
            local(parameter).sub_(update, alpha=group["lr"])

    def _dealt(self, work: dealing.Work, like: Any) -> dealing.Work:
        """`work` for this rank's part of parameters like this one, shared with the other ranks."""
        if not is_sharded(like):
            return partial(dealing.among_replicas, work, None) if self._replicas > 1 else work
        *replicas, shards = like.device_mesh.get_all_groups()
        for group in replicas:
            work = partial(dealing.among_replicas, work, group)
        # The rows of a parameter with more axes, such as experts, are whole matrices already.
        return partial(dealing.among_shards, work, shards, len(like)) if like.ndim == 2 else work

    def _adamw(self, group: Group) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        has_complex = any(map(torch.is_complex, parameters))
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=not has_complex,  # the fused kernel takes only real numbers
            has_complex=has_complex,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("lr", "weight_decay", "eps")},
        )
