"""What a layer knows besides its input."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from tzoo.blocks.cache import Cache, Memory
from tzoo.blocks.hooks import Hooks
from tzoo.blocks.planning import CallPlan
from tzoo.blocks.positions.base import PositionEncoder
from tzoo.core.errors import TzooError
from tzoo.ops import compiling, documents
from tzoo.ops.attention.plan import AttentionPlan, Mask
from tzoo.ops.attention.scores import Bias
from tzoo.ops.hardware import compute_dtype
from tzoo.ops.rotation import Rotation
from tzoo.ops.tokens import Tokens

T = TypeVar("T")

_PROBE_LENGTH = 32


class AuxLoss(NamedTuple):
    """A loss that depends on statistics of the whole batch, such as the balance of experts."""

    totals: Tensor
    """This process's sums, without gradient. The trainer adds them up over all processes."""
    share: Callable[[Tensor], Tensor]
    """This process's part of the loss, given the added-up totals."""
    after_step: Callable[[Tensor], None] | None = None
    """Called once after each optimizer step, with the totals of all its passes and devices."""


class Context:
    """One layer's view of one call. `Stack.plan` makes them all before the first layer runs.

    It cannot be changed, so a checkpointed layer finds the same context when it runs again.
    """

    layer: int
    """The index of the running layer. Use it in the keys of `cache.states`."""
    causal: bool
    tokens: Tokens
    """Each token's `position`, and its document in `segment`, which is 0 on padding."""
    cache: Cache | None
    """Set in decoding, where a call has only the new tokens."""
    memory: Memory | None
    """The encoder's output, in the decoder of a `seq2seq`."""
    state: Mapping[str, Tensor]
    """What earlier layers gave to `pass_on`."""
    aux_losses: list[AuxLoss] | None
    """Takes this layer's auxiliary losses. None if the caller wants none."""
    hooks: Hooks
    """The recording hooks on values inside this layer."""
    position: PositionEncoder
    rotation: Rotation | None
    bias: Bias | None
    keep_rate: Tensor | None
    """Under stochastic depth, the chance that an example runs a branch of this layer."""
    real_rows: Tensor | None
    """The flat indices of the tokens that are not padding, where skipping the others pays."""
    read_rows: Tensor | None
    """The same, but in the last layer only those that the head reads."""
    planned: CallPlan
    passed: dict[str, Tensor]
    """Takes what this layer passes on. Only the stack reads it."""

    # Not a dataclass or a tuple: FSDP rebuilds those, and `passed` would be a copy.
    def __init__(self, members: Mapping[str, Any], **changes: Any) -> None:
        if torch.compiler.is_dynamo_compiling():  # which cannot follow writes to `__dict__`
            for name, value in {**members, **changes}.items():
                object.__setattr__(self, name, value)
        else:
            self.__dict__.update(members, **changes)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(
            f"a context cannot be changed. Give later layers a value with "
            f"context.pass_on('{name}', value), and read it from context.state."
        )

    def replace(self, **changes: Any) -> "Context":
        if torch.compiler.is_dynamo_compiling():
            return Context({name: getattr(self, name) for name in _MEMBERS}, **changes)
        return Context(self.__dict__, **changes)

    def eagerly(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function outside of any compiled graph, for work that depends on the data."""
        return compiling.eagerly(function, *arguments)

    def pass_on(self, name: str, value: Tensor) -> None:
        """Makes `value` the `state[name]` of all later layers in this call."""
        self.passed[name] = value

    def rotate(self, heads: Tensor) -> Tensor:
        """Rotates queries or keys by the position scheme's angles, if it has any."""
        return self.rotation(heads) if self.rotation else heads

    def rotate_cached(self, pattern: Mask, keys: Tensor) -> Tensor:
        """`rotate` for the keys of all tokens that the cache holds under `pattern`."""
        if self.cache is None or self.rotation is None:
            return self.rotate(keys)
        rotation = self.position.rotation(self.planned.kv_cache(pattern).tokens, keys.dtype)
        return rotation(keys) if rotation else keys

    def plan(self, pattern: Mask, keys: Tensor | None = None) -> AttentionPlan:
        """Which pairs of tokens count under `pattern`. One that reads content needs the `keys`."""
        return self.planned.attention(pattern, keys)

    def append_to_cache(
        self, pattern: Mask | None, *new: Tensor, name: str = ""
    ) -> tuple[Tensor, ...]:
        """Appends keys and values, (batch, heads, length, width), to the cache, and gives all."""
        if self.cache is None:
            return new
        held, layer = self.planned.kv_cache(pattern), self.layer
        keys = held.store((layer, name, "k"), new[0])
        return (keys, held.store((layer, name, "v"), *new[1:])) if len(new) > 1 else (keys,)

    def recent(self, x: Tensor, size: int, key: Hashable) -> Tensor:
        """For each token of (batch, length, width), the last `size` of its document up to itself.

        Gives (batch, length, size, width), with zeros before a document's start. In decoding the
        earlier tokens are kept in the cache under `key`, for which the calling module serves.
        """
        if self.cache is None:  # reading `layer` would compile each layer for itself
            return documents.windows(x, self.tokens, size, None)[0]
        (earlier,) = self.cache.states.get((self.layer, key), (None,))
        windows, latest = documents.windows(x, self.tokens, size, earlier)
        self.cache.states[self.layer, key] = (latest,)
        return windows

    def tokenwise(
        self, module: nn.Module, x: Tensor, *more: Any, only_read_tokens: bool = False
    ) -> Tensor:
        """Calls a module that treats each token alone. Tokens that are skipped get zeros.

        `only_read_tokens` says that no other token of this layer will read the result.
        """
        chosen = self.read_rows if only_read_tokens else self.real_rows
        if chosen is None:
            return module(x, *more)
        rows = x.flatten(0, 1)
        some = module(rows.index_select(0, chosen), *more)
        whole = some.new_zeros(rows.shape[0], some.shape[-1]).index_copy_(0, chosen, some)
        return whole.unflatten(0, x.shape[:2])

    def decode(self, module: nn.Module, x: Tensor, may_be_tokenwise: bool = False) -> Tensor:
        """`module(x, self)` with a cache, whether or not the module keeps anything in it.

        If the first call stores nothing there, the module's inputs are cached, and each later call
        reruns it on all of them. One that `may_be_tokenwise` is rerun only if a trial shows that
        other tokens move its output.
        """
        assert self.cache is not None
        rereads, name = (self.layer, ("rereads", module)), f"input {id(module)}"
        if rereads in self.cache.states:
            (inputs,) = self.append_to_cache(None, x[:, None], name=name)
            seen = self.planned.kv_cache(None).tokens
            return self._without_cache(module, inputs[:, 0], seen)[:, -x.shape[1] :]
        entries, output = self.cache.entries, module(x, self)
        kept_nothing = self.cache.length == self.tokens.length and self.cache.entries == entries
        if kept_nothing and (not may_be_tokenwise or self._mixes_tokens(module, x)):
            self.cache.states[rereads] = ()
            self.append_to_cache(None, x[:, None], name=name)
        return output

    def _mixes_tokens(self, module: nn.Module, like: Tensor) -> bool:
        shape, generator = (2, _PROBE_LENGTH, like.shape[-1]), torch.Generator().manual_seed(0)
        rows = torch.randn(shape, generator=generator, device="cpu").to(like)
        rows[1, -1] = rows[0, -1]  # the same last token after two other texts
        last = self._without_cache(module, rows, Tokens.run(_PROBE_LENGTH, like.device))[:, -1]
        return not torch.allclose(last[0], last[1], rtol=1e-4, atol=1e-6)

    def _without_cache(self, module: nn.Module, inputs: Tensor, tokens: Tokens) -> Tensor:
        lost = _LostState(module)
        whole = self.replace(
            tokens=tokens,
            cache=None,
            planned=CallPlan(tokens, self.causal, None, self.memory),
            rotation=self.position.rotation(tokens, compute_dtype(inputs)),
            hooks={},
            aux_losses=None,
            real_rows=None,
            read_rows=None,
            state=lost if self.state else self.state,
            passed=lost,
        )
        return module(inputs, whole)


_MEMBERS = tuple(Context.__annotations__)


class _LostState(dict[str, torch.Tensor]):
    """What layers pass on covers only the new tokens, so a module that rereads cannot use it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.owner = type(module).__name__

    def _refuse(self, *_: object) -> NoReturn:
        raise TzooError(
            f"{self.owner} uses the state between layers, but keeps nothing in the cache. Set "
            "tokenwise = True on its class if it treats each token alone, or keep a state in "
            "context.cache.states."
        )

    __getitem__ = __setitem__ = __contains__ = get = _refuse
