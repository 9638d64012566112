"""Puts trained weights into a model, which may differ from the one that they were trained in."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tzoo.blocks.stems.backbone import restoring
from tzoo.core.documents import merge
from tzoo.core.errors import TzooError
from tzoo.data.preprocess import Preprocess
from tzoo.models import layerwise
from tzoo.models.base import Family, Model
from tzoo.models.lazy import LazyTensor, Weight, values_of
from tzoo.models.metadata import Metadata
from tzoo.models.quantization import to_float, to_int8
from tzoo.ops.shards import sharded

log = logging.getLogger("tzoo")

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")

# Changing one of these options replaces a part, whose weights may then be new or left over.
_PARTS_OF = {
    "head": r"\b(head|cls)\.",
    "num_classes": r"\bhead\.",
    "attention": r"\.attention\.(?!qkv|output)",
    "projection": r"\.attention\.(global_qkv|qkv|output)\.",
    "modifiers": r"modifiers\.",
    "block": r"\.blocks\.\d+\.(?!(cross_)?attention\.|feedforward\.)",
    "hops": r"\.hop\.",
    "position": r"\.position\.",
    "feedforward": r"\.feedforward\.",
    "norm": r"norm\.",
    "norm_position": r"(stack|coder)\.norm\.",
    "final_norm": r"(stack|coder)\.norm\.",
    "qk_norm": r"\.(query|key)_norm\.",
    "bias": r"\.bias$",
    "depth": r"\.blocks\.",
    "layer_groups": r"\.blocks\.",
    "stem": r"\bstem\.",
    "cls_token": r"\bcls\.",
    "registers": r"\bregisters\.",
    "token_types": r"embedding\.types\.",
    "embedding_projection": r"embedding\.projection\.",
    "target_embedding_norm": r"target_norm\.",
    "embedding_norm": r"(^|image\.|embedding\.)norm\.",
}


class Weights(NamedTuple):
    own: Mapping[str, Weight]
    """Exactly the weights of the model as it was trained."""
    spare: Mapping[str, Weight] = {}
    """Trained weights for the head that replaces its own, such as BERT's pooler."""
    unused: tuple[str, ...] = ()
    """The names of other heads' weights that the source holds."""


@dataclass(frozen=True)
class Trained:
    """A trained model from any source, before its weights are read."""

    source: object
    options: Family
    metadata: Metadata
    read_weights: Callable[[Family], Weights]
    """Reads the weights, given the options of the model that they will be loaded into."""

    def changed(self, overrides: Mapping[str, Any]) -> Family:
        """Its options with `overrides`. A new head starts as its architecture has it."""
        overrides = merge({}, overrides)
        if overrides.get("num_classes") and not self.options.num_classes:
            overrides.setdefault("head", "classifier")
        options, origin = self.options.changed(overrides), self.metadata.origin
        name = options.head.entry().name
        if origin and name in origin.heads and type(options.head) is not type(self.options.head):
            options = options.changed({"head": merge(origin.heads[name], overrides["head"])})
        trained = self.options.parametrization
        if not options.parametrization.keeps_meaning(trained, self.options.depth, options.depth):
            raise TzooError(
                f"{self.source}: its weights mean something else under another parametrization. "
                f"Leave `parametrization` as it was, {trained.dump()}, or build a new model."
            )
        named = overrides.get("parametrization")
        following = trained.at_depth(self.options.depth, options.depth)
        if not (isinstance(named, Mapping) and named.keys() & following.keys()):
            overrides.pop("parametrization", None)  # naming it again changes nothing
        for old, new in zip(self.options.stacks, options.stacks, strict=True):
            if old.heads != new.heads and old.dim == new.dim:
                raise TzooError(
                    f"{self.source}: its weights were trained as {old.heads} heads, and mean "
                    f"nothing as {new.heads}. Leave `heads` as it was, or build a new model."
                )
        kept = options.kept_from(self.options)
        options = _with_kept_positions(options, self.options, self._length())
        return options.changed({key: kept[key] for key in kept.keys() - overrides.keys()})

    def load(
        self,
        overrides: Mapping[str, Any],
        dtype: torch.dtype | str | None = None,
        new_output: bool = False,
        mesh: Any = None,
    ) -> Model:
        """`new_output` draws a classifier's output layer anew, as other labels need.

        With a `mesh`, each rank keeps its own rows of the layers' weights.
        """
        options, dtype = self.changed(overrides), _floating(dtype)
        weights = self.read_weights(options)
        model = restore(self.options, weights, self.source, options, new_output, mesh)
        return self._equip(model.to(dtype).eval(), new_output)

    def outline(self, overrides: Mapping[str, Any], new_output: bool = False) -> Model:
        """What `load` would give, with shapes but no weights."""
        return self._equip(skeleton(self.changed(overrides)), new_output)

    def draws_weights(self, overrides: Mapping[str, Any]) -> bool:
        """Whether `load` would draw some weight at random. Reads no weights."""
        both = self.options, self.changed(overrides)
        original, model = (skeleton(it.changed({"quantization": None})) for it in both)
        fitted, _ = _fit(model, original, Weights(original.state_dict()), self.source, False)
        return fitted.keys() != model.state_dict().keys()

    def _length(self) -> int | None:
        """The length of its training. For a checkpoint, that of pretraining, not of fine-tuning."""
        stated, trained = getattr(self.options, "max_length", None), self.metadata.trained_length
        return (stated or trained) if self.metadata.origin else (trained or stated)

    def _equip(self, model: Model, new_output: bool) -> Model:
        model.adopt(self.metadata)
        old, new = self.options, model.options
        if new_output or type(old.head) is not type(new.head) or old.num_classes != new.num_classes:
            model.labels = model.task = model.target_scale = None
        if model.preprocess and (shape := getattr(new, "image_shape", None)):
            model.preprocess = _resized(model.preprocess, shape)
        return model


def _with_kept_positions(options: Family, trained: Family, length: int | None) -> Family:
    """Each layer's new scheme takes over what it can of the one that it replaces."""
    period = math.lcm(len(options.positions), len(trained.positions))
    pairs = list(zip(options.cycled(options.positions), cycle(trained.positions)))[:period]
    kept = [(new, new.kept_from(old, length)) for new, old in pairs]
    if not any(taken for _, taken in kept):
        return options
    return options.changed({"position": [new.dump() | taken for new, taken in kept]})


def _resized(preprocess: Preprocess, shape: tuple[int, int]) -> Preprocess | None:
    """Adapts preprocessing to a new size with the same crop ratio; None if it is not square."""
    size, resize = shape[0], preprocess.resize
    changes = {"size": size, "resize": resize and round(resize * size / preprocess.size)}
    return preprocess.changed(changes) if shape[0] == shape[1] else None


def restore(
    trained: Family,
    weights: Weights,
    source: object,
    options: Family,
    new_output: bool = False,
    mesh: Any = None,
) -> Model:
    """A model with `options`, from `weights` that fit the options `trained`.

    A module can derive a weight that it lacks with a method `inherit(name, weights, source)`,
    whose docstring says how. `model.changes` lists every weight that was not simply copied.
    """
    if mesh is None or trained.quantization:
        weights = weights._replace(own={name: values_of(it) for name, it in weights.own.items()})
    if (options != trained or new_output) and (options.quantization or trained.quantization):
        return _through_floats(trained, weights, source, options, new_output)
    original = skeleton(trained)
    _require_exact(original, weights.own, source)
    model = original if options == trained else skeleton(options)
    state, changes = _fit(model, original, weights, source, new_output)
    # A user's block may hold tensors outside its state dict, which only a real build makes.
    complete = state.keys() == model.state_dict().keys() >= dict(model.named_buffers()).keys()
    if not complete or options.users_parts:
        with restoring(state):
            model = layerwise.build(options, mesh)
    held = model.state_dict(keep_vars=True)
    layered = set() if mesh is None else layerwise.in_layers(model)
    values = {
        name: sharded(values_of(it), mesh) if held[name] in layered else values_of(it)
        for name, it in state.items()
    }
    model.load_state_dict(_tied_as_in(model, values), strict=False, assign=True)
    model.changes = changes | dict.fromkeys(weights.unused, "unused: it belongs to another head")
    if changes:
        listed = _listed(_head_as_one(model.changes))
        log.warning("%s: weights that were not loaded as they are:\n%s", source, listed)
    return model


def _tied_as_in(model: Model, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """With one object for the names of a shared weight, which assigning would else untie."""
    tied, first_names = dict(state), dict[Tensor, str]()
    for name, held in model.state_dict(keep_vars=True).items():
        first = first_names.setdefault(held, name)
        if first != name and {first, name} <= state.keys() and state[first].equal(state[name]):
            if isinstance(held, nn.Parameter) and not isinstance(tied[first], nn.Parameter):
                tied[first] = nn.Parameter(state[first], held.requires_grad)
            tied[name] = tied[first]
    return tied


def _through_floats(
    trained: Family, weights: Weights, source: object, options: Family, new_output: bool
) -> Model:
    """Weights are fitted to other options as floats, and rounded last."""
    if trained.quantization:
        weights = Weights(to_float(restore(trained, weights, source, trained)).state_dict())
    before, after = (each.changed({"quantization": None}) for each in (trained, options))
    model = restore(before, weights, source, after, new_output)
    model.options = options
    return to_int8(model.float()) if options.quantization else model


def skeleton(options: Family) -> Model:
    """The model with shapes but no weights."""
    if not options.users_parts:
        with torch.device("meta"):
            return options.build()
    # A constructor may read values, as with `.item()`, and then gets as few real tensors as do.
    with torch.random.fork_rng(devices=[]):
        with suppress(RuntimeError, TypeError), torch.device("meta"):
            return options.build()
        with (
            suppress(RuntimeError, TypeError),
            register_module_parameter_registration_hook(_on_meta),
        ):
            return options.build().to("meta")
        return options.build().to("meta")


def _on_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
    return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)


def _require_exact(model: Model, weights: Mapping[str, Weight], source: object) -> None:
    wanted = model.state_dict()
    faults = dict.fromkeys(sorted(wanted.keys() - weights.keys()), "is missing")
    faults |= dict.fromkeys(sorted(weights.keys() - wanted.keys()), "has no place in the model")
    for name in sorted(wanted.keys() & weights.keys()):
        if wanted[name].shape != weights[name].shape:
            faults[name] = _misfit(weights[name], wanted[name])
    refuse_misfits(source, faults)


def refuse_misfits(source: object, faults: Mapping[str, str]) -> None:
    if faults:
        raise TzooError(f"{source}: the weights do not fit its config:\n{_listed(faults)}")


def _fit(
    model: Model, original: Model, held: Weights, source: object, new_output: bool
) -> tuple[dict[str, Weight], dict[str, str]]:
    weights = held.own
    changed = _changed_options(original.options, model.options)
    replaceable = [_PARTS_OF[key] for key in changed if key in _PARTS_OF]
    if "attention" in changed:
        replaceable += _other_mixers(model, original)
    new_head = type(model.options.head) is not type(original.options.head)
    state, changes, faults = {}, {}, {}
    wanted, drawn = model.state_dict(), f"new, by init '{model.options.init.entry().name}'"
    for name, empty in wanted.items():
        given = None if new_head and name.startswith("head.") else weights.get(name)
        if new_output and name.startswith("head.output."):
            changes[name] = drawn
        elif given is not None and given.shape == empty.shape and _same_grid(name, model, original):
            state[name] = given
        elif name in held.spare and held.spare[name].shape == empty.shape:
            state[name], changes[name] = (
                held.spare[name],
                "pretrained, from the source's spare head",
            )
        elif inherited := _inherit(name, empty, model, original, weights):
            state[name], changes[name] = inherited
        elif any(re.search(pattern, name) for pattern in replaceable):
            changes[name] = drawn
        else:
            faults[name] = "is missing" if given is None else _misfit(given, empty)
    if faults:
        raise TzooError(
            f"{source}: its weights cannot be kept with another {', '.join(changed)}:\n"
            f"{_listed(faults)}\nLeave those options as they were, or build a new model."
        )
    return state, changes | {name: "dropped" for name in weights if name not in wanted}


def _other_mixers(*models: Model) -> list[str]:
    """Patterns for the layers whose mixer is not attention in one of the models."""
    return [
        re.escape(f"{path}.")
        for model in models
        for path, module in model.named_modules()
        if re.search(r"\d\.attention$", path) and not hasattr(module, "qkv")
    ]


def _same_grid(name: str, model: Model, original: Model) -> bool:
    """False for a position table whose rows mean other patches, though they are equally many."""
    path, found, _ = name.partition(".position.")
    grids = (found and m.get_submodule(f"{path}.position").grid for m in (model, original))
    return len(set(grids)) == 1


def _changed_options(old: Family, new: Family) -> list[str]:
    pairs = [(old, new), *zip(old.stacks, new.stacks, strict=True)]
    fields = ((a, b, key, it) for a, b in pairs for key, it in type(a).model_fields.items())
    return sorted(
        {it.alias or key for a, b, key, it in fields if getattr(a, key) != getattr(b, key)}
    )


def _inherit(
    name: str, empty: Tensor, model: Model, original: Model, weights: Mapping[str, Weight]
) -> tuple[Weight, str] | None:
    path, sources = name, dict(original.named_modules())
    while path := path.rpartition(".")[0]:
        module: Any = model.get_submodule(path)
        if hasattr(module, "inherit") and isinstance(sources.get(path), nn.Module):
            start = len(path) + 1
            own = {k[start:]: it for k, it in weights.items() if k[:start] == f"{path}."}
            make = partial(_inherited, module, name[start:], own, sources[path])
            if (made := make()) is not None and made.shape == empty.shape:
                return LazyTensor(make, ()), module.inherit.__doc__  # made again, not kept waiting
    return None


def _inherited(module: Any, name: str, weights: Mapping[str, Weight], source: nn.Module) -> Any:
    made = module.inherit(name, {key: values_of(it) for key, it in weights.items()}, source)
    return None if made is None else made.clone(memory_format=torch.contiguous_format)


def _misfit(given: Weight, wanted: Tensor) -> str:
    return f"has shape {tuple(given.shape)}, not {tuple(wanted.shape)}"


def _head_as_one(notes: Mapping[str, str]) -> dict[str, str]:
    """A dropped head with layers of its own, such as an MAE's decoder, would fill the screen."""
    gone = {name for name, note in notes.items() if name.startswith("head.") and note == "dropped"}
    is_deep = any(map(_LAYER.search, gone))
    return {"the old head" if is_deep and name in gone else name: notes[name] for name in notes}


def _listed(notes: Mapping[str, str]) -> str:
    """One line for each weight, with the same weight of several layers on one line."""
    layers: dict[tuple[str, str], list[str]] = {}
    for name, note in notes.items():
        pattern = _LAYER.sub("{}", name, 1)
        layers.setdefault((pattern, note), []).extend(_LAYER.findall(name)[:1])
    return "\n".join(
        f"  {name.replace('{}', ','.join(numbers))}: {note}"
        for (name, note), numbers in layers.items()
    )


def _floating(dtype: torch.dtype | str | None) -> torch.dtype:
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype or torch.float32
    if not (isinstance(found, torch.dtype) and found.is_floating_point):
        raise TzooError(f"dtype: '{dtype}' is not float32, bfloat16, float16 or float64.")
    return found
