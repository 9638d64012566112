"""Puts a registry entry into small models of every family that takes it."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tzoo.analysis.conformance import samples
from tzoo.analysis.conformance.samples import Sample
from tzoo.blocks.attention import Attention
from tzoo.blocks.mixer import Mixer
from tzoo.core import registry
from tzoo.core.documents import merge
from tzoo.core.errors import TzooError
from tzoo.core.options import Part, choose
from tzoo.models.base import Family, Model
from tzoo.ops.attention.dispatch import AttentionCall, Proceed, intercept
from tzoo.ops.attention.plan import AttentionPlan, Mask

BLOCK_KINDS = (
    *("attention", "projection", "modifier", "block", "position", "feedforward"),
    *("norm", "stem", "head", "init", "parametrization", "model"),
)
# Kinds that act inside attention, and so need inputs that are long enough for every kernel.
_IN_ATTENTION = ("attention", "projection", "modifier", "position")
FAMILIES = ("decoder", "encoder", "seq2seq", "vit")
SMALL = {"dim": 32, "heads": 2, "depth": 2}
SHORT = 41
LENGTHS = (330, 660, 1320, 2640)  # each is more than one tile, and no multiple of one

_DENSE_AND_SPARSE = [{"attention": ["dense", {"type": "sliding_window", "window": 40}]}]
# The other model options that a block of each kind needs in order to be exercised.
_SURROUNDINGS: dict[str, list[dict[str, Any]]] = {
    **dict.fromkeys(["position", "projection", "modifier", "block"], _DENSE_AND_SPARSE),
    "head": [{"num_classes": 3}],
    "stem": [{"patch_size": 4}, {"patch_size": 16}],
}


@dataclass(eq=False)
class Subject:
    """One small model around the block under test."""

    document: dict[str, Any]
    length: int | None = None
    """The longest input; if unset, one at which its patterns are sparse."""
    shrunk: bool = False
    """The block's sizes were reduced, so that short inputs reach its edges."""
    dtype: torch.dtype = torch.float64
    _built: dict[int, Model] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.options: Family = choose("model", self.document)

    @property
    def mixers(self) -> list[Mixer]:
        return [mixer for stack in self.options.stacks for mixer in stack.attention]

    @cached_property
    def patterns(self) -> list[Mask]:
        """The patterns that the model sends to the attention kernels."""
        plans = self.plans(self.sample(samples.unpadded(1)), 1)
        return [plan.pattern for plan in plans if plan.pattern]

    @property
    def reads_text(self) -> bool:
        return self.options.interface != "vit"

    @cached_property
    def pools(self) -> bool:
        """Whether the model gives one output for a whole row."""
        return self.sample(samples.unpadded(1)).run(self.model(1)).ndim == 2

    @cached_property
    def longest(self) -> int:
        if self.length:
            return self.length
        return next((length for length in LENGTHS if self.is_sparse(length)), LENGTHS[0])

    def is_sparse(self, length: int) -> bool:
        """Whether each pattern that masks at all hides half of the keys from the last query."""
        for plan in self.plans(self.sample(samples.unpadded(length)), length):
            seen = plan.allows(plan.queries.as_queries(slice(-1, None)), plan.keys.as_keys())
            if plan.pattern and not plan.pattern.allows_all and seen.float().mean() > 0.5:
                return False
        return True

    def sized(self, length: int) -> dict[str, Any]:
        sizes: dict[str, Any] = {}
        if size := getattr(self.options, "patch_size", None):
            sizes["image_size"] = [n * size for n in samples.grid_of(length)]
            patch = {"patch_size": size}
            is_vit = self.options.interface == "vit"
            sizes |= patch if is_vit else {"image": merge(self.options.dump()["image"], patch)}
        if self.reads_text:
            sizes |= {"vocab_size": samples.VOCABULARY, "max_length": length + 1}
        return self.document | sizes

    def model(self, length: int, dtype: torch.dtype | None = None) -> Model:
        """A new copy in eval mode, always with the same weights."""
        if length not in self._built:
            torch.manual_seed(0)
            model = choose("model", self.sized(length)).build()
            # Initial weights are small or zero and would hide bugs, so noise is added to them.
            for weight in (
                it for it in model.parameters() if it.is_floating_point() or it.is_complex()
            ):
                spread = 0.7 * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
                weight.data += spread * torch.randn_like(weight)
            self._built[length] = model
        return copy.deepcopy(self._built[length]).to(dtype or self.dtype).eval()

    def sample(self, segments: Tensor, marks_globals: bool = False) -> Sample:
        return Sample.draw(self.options, segments, marks_globals and bool(self.patterns))

    def variety(self, length: int) -> Iterator[Sample]:
        """An input of each layout that the model takes, the simplest first."""
        yield self.sample(samples.unpadded(length))
        if self.reads_text:
            yield self.sample(samples.padded(length), marks_globals=True)
            if not self.pools:
                yield self.sample(samples.packed(length))

    def plans(self, sample: Sample, length: int) -> list[AttentionPlan]:
        """Each distinct plan of self-attention in a call."""
        plans: list[AttentionPlan] = []

        def note(call: AttentionCall, proceed: Proceed) -> Tensor:
            if call.plan.pattern and call.plan.aligned and call.plan not in plans:
                plans.append(call.plan)
            return proceed(call)

        with torch.no_grad(), intercept(note):
            sample.run(self.model(length))
        return plans


def in_training(model: Model) -> Model:
    """In training mode, where a block may read its whole batch, but with dropout off."""
    for module in model.train().modules():
        if isinstance(module, nn.Dropout):
            module.eval()
        elif isinstance(module, Attention):
            module.dropout = 0.0
    return model


def subjects_of(
    entry: registry.Entry, options: Mapping[str, Any], length: int | None
) -> list[Subject]:
    """With no `options`, a pattern is tried at small sizes as well as at its defaults."""
    given = merge({"type": entry.name}, options)
    part = choose(entry.kind, given, f"{entry.kind}/{entry.name}")
    if isinstance(part, Family):
        return _of_model(part, entry.name, options, length)
    if entry.kind not in _IN_ATTENTION:
        return _hosts(entry.kind, given, length or SHORT)
    full = _hosts(entry.kind, given, length)
    if not options and (small := _shrunk(part)) != part.dump():
        with suppress(TzooError):
            return [*_hosts(entry.kind, small, length, shrunk=True), *full[:2]]
    return full


def option_of(kind: str) -> str:
    """The model's option that takes the parts of a kind."""
    return "modifiers" if kind == "modifier" else kind


def _hosts(
    kind: str, block: dict[str, Any], length: int | None, shrunk: bool = False
) -> list[Subject]:
    hosts, refusal = [], None
    for family in FAMILIES:
        for around in _SURROUNDINGS.get(kind, [{}]):
            try:
                document = {"type": family, **SMALL, **around, option_of(kind): block}
                hosts.append(Subject(document, length, shrunk))
                break
            except TzooError as error:
                refusal = error
    if not hosts:
        raise TzooError(f"{kind}/{block['type']}: no family takes it. {refusal}")
    return hosts


def _of_model(
    family: Family, name: str, options: Mapping[str, Any], length: int | None
) -> list[Subject]:
    lists = family.attention, family.feedforward, family.positions
    layers = max(2, *map(len, lists), family.layer_groups or 0)
    layers = max(layers, getattr(family, "hops", 0))
    small = {"type": name, **SMALL, "depth": layers}
    small["kv_heads"] = 1 if family.key_heads < family.heads else None
    if getattr(family, "embedding_dim", None):
        small["embedding_dim"] = 16
    full = Subject(merge(small, options), length)
    patterns = [_shrunk(mixer) for mixer in family.attention]
    if options or patterns == [mixer.dump() for mixer in family.attention]:
        return [full]
    return [Subject(small | {"attention": patterns}, length, shrunk=True), full]


def _shrunk(part: Part) -> dict[str, Any]:
    """Returns the part's options with large integers reduced, as far as validation allows."""
    for name, value in part.dump().items():
        if type(value) is int and value > 8:
            with suppress(TzooError):
                part = part.changed({name: min(max(value // 16, 4), 16)})
    return part.dump()
