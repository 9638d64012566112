"""Keeps the updates that are too small to change a 16-bit weight.

bfloat16 holds 8 bits, so it drops any update below 1/512 of the weight: at a usual rate, all those
of a norm's gain. Here each weight has 16 more bits beside it, which with its own make a float32.
That costs 2 bytes for each trained value, where a float32 copy with float32 moments costs 8.
"""

from typing import Any

import torch
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.ops import shards

_KEY = "rounding_error"
_UNIT = 2.0**-23  # of the weight; rounding it to bfloat16 errs by at most 2**15 of these
# A running mean in bfloat16 stops moving once a step changes it by less than 1/256.
_SLOWEST_DECAY = 0.995


class CompensatedUpdates:
    """Has an optimizer write its update into zeroed weights, then adds that in float32."""

    def __init__(self, optimizer: torch.optim.Optimizer, decoupled: list[Any], format: int) -> None:
        """`decoupled` says for each group whether its weight decay is AdamW's kind, or SGD's."""
        groups = optimizer.param_groups
        if None in decoupled and format > 1:
            raise TzooError(
                "train.precision: bf16-true would drop this optimizer's small updates. Use "
                "bf16-mixed; or, if weight decay is all that it reads the weights for, mark each "
                "parameter group with `decoupled`: True as in AdamW, or False as in SGD."
            )
        if format > 1 and any(max(g.get("betas", [0])) > _SLOWEST_DECAY for g in groups):
            raise TzooError(
                f"train.optimizer.betas: under bf16-true a running mean with a decay above "
                f"{_SLOWEST_DECAY} cannot fall. Lower it, or use train.precision=bf16-mixed."
            )
        self.optimizer, self.decoupled = optimizer, decoupled
        self._weights: dict[Tensor, Tensor] = {}

    def _groups(self) -> list[tuple[dict[str, Any], bool]]:
        paired = zip(self.optimizer.param_groups, self.decoupled, strict=True)
        return [(group, decoupled) for group, decoupled in paired if decoupled is not None]

    @torch.no_grad()
    def before_update(self) -> None:
        for group, decoupled in self._groups():
            for parameter in group["params"]:
                if parameter.grad is not None and not parameter.is_complex():  # it keeps 32 bits
                    weight = shards.local(parameter)
                    if not decoupled and (decay := group.get("weight_decay")):
                        shards.local(parameter.grad).add_(weight, alpha=decay)
                    self._weights[parameter] = weight.clone()
                    weight.zero_()

    @torch.no_grad()
    def after_update(self) -> None:
        for group, decoupled in self._groups():
            kept = 1 - decoupled * group["lr"] * group.get("weight_decay", 0)
            for parameter in filter(self._weights.__contains__, group["params"]):
                state = self.optimizer.state[parameter]
                if _KEY not in state:
                    state[_KEY] = torch.zeros_like(parameter)
                # Stored as bfloat16 but viewed as int16, since loading casts state to that dtype.
                error = shards.local(state[_KEY]).view(torch.int16)
                weight, exact = shards.local(parameter), self._weights.pop(parameter).float()
                exact.addcmul_(exact.abs(), error, value=_UNIT).mul_(kept).add_(weight)
                rounded = weight.copy_(exact).float()
                units = exact.sub_(rounded).div_(rounded.abs_()).div_(_UNIT)
                error.copy_(units.nan_to_num_(0).round_().clamp_(-(2**15), 2**15 - 1))
