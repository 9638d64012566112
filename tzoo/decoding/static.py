"""The static step: one token a row through fixed buffers, recorded once and then replayed."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tzoo.blocks.cache import Cache
from tzoo.blocks.declarations import declares, overrides
from tzoo.blocks.feedforward.expert_list import ExpertList
from tzoo.blocks.patterns.base import Pattern
from tzoo.blocks.skipping import is_watched
from tzoo.blocks.static_cache import StaticCache
from tzoo.core.errors import TzooError, is_out_of_memory
from tzoo.core.options import Part
from tzoo.decoding.options import Generation
from tzoo.decoding.prompts import has_source, position_limit
from tzoo.models.base import Model
from tzoo.ops import compiling, cpu_graphs, cuda_graphs, native

RESERVED = 256  # a generous limit is seldom reached, so a cache grows to it only when needed
STEPS_TO_CAPTURE = 8  # a capture costs about as much as a few plain steps
# Compiling takes tens of seconds, and saves a replayed step a millisecond or so. Waiting until the
# saving would have paid for it costs at most twice as much as knowing the future.
STEPS_TO_COMPILE = 20_000
# Loading the native kernels takes half a second, which they save in reading about this many.
WEIGHTS_FOR_KERNELS = 2**31
PASS_COST = 1.4  # a pass over several tokens is not replayed, and takes as long as this many steps
_BYTES_PER_LAYER = 28e6  # memory delivers about this many while Python runs one layer
_SHORTEST_BUCKET = 64


def is_static(model: Model, options: Generation, cache: Cache) -> bool:
    """Whether steps after the prompt, which is in `cache`, are static. If asked for, they must."""
    asked = (
        "compile" if options.compile else options.cache_implementation and "cache_implementation"
    )
    if options.cache_implementation == "dynamic" or not (asked or next(model.parameters()).is_cuda):
        return False
    if (reason := _obstacle(model, cache)) and asked:
        raise TzooError(f"{asked}: this model has no static step, as {reason}. Leave it unset.")
    return not reason


def replays_on_cpu(model: Model, options: Generation, cache: Cache) -> bool:
    """Whether one row gains by the static step here, although nobody asked for it."""
    if options.cache_implementation or not all(it.is_cpu for it in model.parameters()):
        return False
    # The general step reads only the chosen experts. A replay knows nothing of autocast.
    routes = any(part.counts_tokens for part in model.options.stacks[-1].feedforward)
    return not (routes or torch.is_autocast_enabled("cpu") or _obstacle(model, cache))


def repays_kernels(model: Model, steps: int) -> bool:
    """Whether this many replayed steps of one row repay loading the native kernels."""
    weights = sum(weight.numel() for weight in model.parameters())
    floats = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    suit = floats in ({torch.float32}, {torch.bfloat16})
    return suit and steps * weights >= WEIGHTS_FOR_KERNELS and native.available()


def _native_pass_cost(model: Model) -> float:
    """A native step only reads the weights. A pass also runs the Python of each layer."""
    layers = sum(stack.depth for stack in model.options.stacks)
    held = sum(weight.nbytes for weight in model.parameters())
    return PASS_COST + layers * _BYTES_PER_LAYER / held


def _lowering() -> cpu_graphs.Lowers:
    from tzoo.ops.native.lowering import Lowering

    return Lowering


def _obstacle(model: Model, cache: Cache) -> str | None:
    options, stack = model.options, model.options.stacks[-1]
    if None in cache.histories:
        return "one of its modules keeps no state, and reads all earlier tokens again"
    if any(pattern and pattern.reads_content for pattern in cache.histories):
        return "its attention pattern reads the content of the keys"
    for part in (options, options.head, *stack.parts()):
        if not _is_static(part):
            return f"its {part.kind} {type(part).__name__} does not declare static_decoding"
    if stack.kernel not in ("auto", "dense", "reference"):
        return f"the kernel '{stack.kernel}' plans by the data"
    if len({weight.device for weight in model.parameters()}) > 1:
        return "its weights are not all on one device"
    if has_hooks(model):
        return "it has hooks, which a replay would not call"
    return None


def has_hooks(model: Model) -> bool:
    """Forward hooks of torch's, or those of an open `tzoo.record`."""
    return is_watched(model) or any(vars(module).get("hooks") for module in model.modules())


def _is_static(part: Part) -> bool:
    if part.is_built_in:
        return getattr(part, "static_decoding", True)
    if part.kind == "init" or declares(part, "static_decoding"):
        return True
    # A pattern's `allows` is elementwise by its contract. Its other methods may do anything.
    is_pattern = getattr(part, "attention_mask", None) is part
    return is_pattern and not any(overrides(part, Pattern, it) for it in ("build", "mark", "keeps"))


def bucket(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, ... Few shapes are compiled, and little is wasted."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


@dataclass
class _Usage:
    """What is remembered of a model between requests. It holds no tensor."""

    steps: Counter[Hashable] = field(default_factory=Counter)
    """The steps taken at each shape."""
    compiles: bool = True
    captures: bool = True
    """Each is false once it has failed."""


_usage: WeakKeyDictionary[Model, _Usage] = WeakKeyDictionary()


class StaticStep:
    """Takes over a cache with `count` rows, for at most `steps` more tokens.

    A finished row keeps its slot in the batch, and is no longer read.
    """

    def __init__(
        self, model: Model, cache: Cache, count: int, steps: int, options: Generation
    ) -> None:
        self.model, self.compile = model, options.compile
        self.usage = _usage.setdefault(model, _Usage())
        self.device = next(model.parameters()).device
        for module in model.modules():  # not on a side stream, which would read freed weights
            if isinstance(module, ExpertList):
                module.share_storage()
        self.records = self.device.type == "cpu" and not options.compile
        self.native = self.records and count == 1 and repays_kernels(model, steps)
        self.pass_cost = _native_pass_cost(model) if self.native else PASS_COST
        weights = (*model.parameters(), *model.buffers()) if self.native else ()
        self.storages = [weight.untyped_storage() for weight in weights]
        self.addresses: list[int] = []
        self.first = self.held = cache.length
        self.uncommitted = False
        self.most = self.first + steps
        rows = torch.arange(bucket(count), device=self.device)
        self.slots = rows[:count].clone()
        self.ids = torch.zeros_like(rows)[:, None]
        self.parents = rows.clone() if options.beams > 1 else None
        source = max(bucket(len(cache.memory.tokens)), _SHORTEST_BUCKET) if cache.memory else 0
        capacity, longest = self._capacity(RESERVED), position_limit(model)
        self.cache = StaticCache(cache, rows.clamp(max=count - 1), capacity, source, longest)
        self.run: Callable[[], Tensor] | None = None

    def __call__(
        self, tokens: Tensor, sources: Tensor | None = None, kept: Tensor | None = None
    ) -> Tensor:
        """The logits of the rows that are `kept`, each after its source row and its token."""
        before, self.slots = self.slots, self.slots if kept is None else self.slots[kept]
        self.ids.index_copy_(0, self.slots, tokens[:, None])
        if self.parents is not None and sources is not None:
            self.parents.index_copy_(0, self.slots, before[sources])
        return self._step().index_select(0, self.slots)

    def read(self, ids: Tensor) -> Tensor:
        """The only row's logits after each of `ids`. If they are several, the cache can rewind."""
        if self.uncommitted:
            self.cache.commit(self.cache.aside)
            self.held, self.uncommitted = self.held + self.cache.aside, False
        if ids.shape[1] == 1:
            self.ids.copy_(ids)
            return self._step()[:, None]
        self._make_room(ids.shape[1])
        self.uncommitted = True
        return self.model(*_inputs(self.model, ids), cache=self.cache).float()

    def _step(self) -> Tensor:
        self._make_room(1)
        # Kernels hold addresses, and sharing a model with another process moves its weights.
        if (addresses := [it.data_ptr() for it in self.storages]) != self.addresses:
            self.run, self.addresses = None, addresses
        logits = self.run() if self.run else self._first_step()
        self.held += 1
        self.usage.steps[self.shape] += 1
        return logits

    def _make_room(self, count: int) -> None:
        if self.held + count > self.cache.capacity:
            # On a CPU every slot costs time, and recording again costs little.
            capacity = self._capacity(max(RESERVED, count) if self.records else self.held)
            self.run = None if self.cache.grow(self.held, capacity) else self.run

    def _capacity(self, more: int) -> int:
        capacity = min(self.held + more, self.most)
        return capacity if self.records else max(bucket(capacity), _SHORTEST_BUCKET)

    def _first_step(self) -> Tensor:
        """Takes a step at a new shape, and settles how the later ones `run`."""
        cache, usage, on_gpu = self.cache, self.usage, self.device.type == "cuda"
        source = cache.memory and len(cache.memory.tokens)
        self.shape = len(self.ids), self.parents is None, source, *(it.room for it in cache.rings)
        repays = on_gpu and usage.compiles and usage.steps[self.shape] >= STEPS_TO_COMPILE
        compiles = repays if self.compile is None else self.compile
        if compiles and self.held == self.first:
            # A layer may still add to `cache.constants`, and would then be compiled twice.
            return step(self.model, cache, self.ids, self.parents)
        worth_it = self.most - self.held > STEPS_TO_CAPTURE
        if self.records and worth_it and not torch.is_autocast_enabled("cpu"):
            return self._start_recorded()
        logits = self._start_compiled() if compiles else self._start(step)
        if self.run and on_gpu and usage.captures and worth_it:
            try:
                self.run = cuda_graphs.capture(self.run, self.device)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                cache.roll_back()
                usage.captures = False
                compiling.notice("The decoding step's CUDA graph", compiling.cause(error))
        return logits

    def _start(self, function: Callable[..., Tensor]) -> Tensor:
        self.run = partial(function, self.model, self.cache, self.ids, self.parents)
        on_gpu = self.device.type == "cuda"
        return cuda_graphs.warm_up(self.run, self.device) if on_gpu else self.run()

    def _start_recorded(self) -> Tensor:
        plain = partial(step, self.model, self.cache, self.ids, self.parents)
        logits, replay = cpu_graphs.record(plain, _lowering() if self.native else None)
        self.run = replay or plain
        return logits

    def _start_compiled(self) -> Tensor:
        if not (reason := compiling.missing_tool(self.device)):
            try:
                return self._start(compiling.compiled(step, fullgraph=True))
            except Exception as error:  # compiling fails before anything runs, and in many ways
                if is_out_of_memory(error):
                    raise
                reason = compiling.cause(error)
        if self.compile:
            raise TzooError(f"compile: the step cannot be compiled ({reason}). Leave it unset.")
        self.usage.compiles = False
        compiling.notice("The decoding step", reason)
        return self._start(step)


def step(model: Model, cache: StaticCache, ids: Tensor, parents: Tensor | None) -> Tensor:
    """The model's usual call. All that it reads and writes stays where it is."""
    if parents is not None:
        cache.select(parents)
    logits = model(*_inputs(model, ids), cache=cache, last_only=True)[:, -1].float()
    cache.commit()
    return logits


def _inputs(model: Model, ids: Tensor) -> tuple[Tensor | None, ...]:
    return (None, None, ids) if has_source(model) else (ids, None)
