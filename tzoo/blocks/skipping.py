"""When it pays to leave out padding and the tokens that the head does not read."""

from torch import Tensor, nn

from tzoo.ops.host import on_host, upload
from tzoo.ops.tokens import readable

_WORTH_SKIPPING = 2**23  # skipped tokens x dim squared; for less, the calls cost more
_COPY_COST = 64  # moving a token costs about as much as its products would at this dim


def is_large(x: Tensor) -> bool:
    """Whether leaving out some of its tokens is possible, and could repay itself."""
    return readable(x) and x.numel() * x.shape[-1] >= _WORTH_SKIPPING


def rows_that_repay(x: Tensor, needed: Tensor) -> Tensor | None:
    """The flat indices of the `needed` tokens, if leaving out the others is worth the copies."""
    if not is_large(x) or len(needed) not in (1, len(x)):
        return None
    tokens, dim = x.shape[:2].numel(), x.shape[-1]
    rows = on_host(needed).expand(x.shape[:2]).flatten().nonzero()[:, 0]
    skipped = tokens - len(rows)
    repays = skipped * dim**2 >= _WORTH_SKIPPING and skipped * dim >= tokens * _COPY_COST
    return upload(rows, x.device) if repays and len(rows) else None


def is_watched(module: nn.Module) -> bool:
    """Whether a forward hook inside may look at any token. See `tokenwise_hook`."""
    return any(
        not getattr(hook, "tokenwise", False)
        for inner in module.modules()
        if inner._forward_pre_hooks or inner._forward_hooks
        for hook in (*inner._forward_pre_hooks.values(), *inner._forward_hooks.values())
    )
