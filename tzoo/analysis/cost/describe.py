"""A run or a model without training it: its resolved config, its cost and its layers."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from tzoo.analysis.cost.counting import FLOAT_BYTES, call_cost, run_cost, state_bytes
from tzoo.analysis.cost.tracing import LONG, MAX_LENGTH, Work
from tzoo.analysis.memory import within_memory
from tzoo.blocks.heads import LanguageModel
from tzoo.blocks.hooks import tokenwise_hook
from tzoo.blocks.positions.base import PositionEncoder
from tzoo.blocks.stack import Stack
from tzoo.core.errors import TzooError
from tzoo.core.options import Part
from tzoo.models.base import Family, Model
from tzoo.models.transfer import skeleton
from tzoo.training.config import Pretrained, Run
from tzoo.training.setup import prepare

DEFAULT_LENGTH = 512
ASSUMED_VOCABULARY = 8192
ASSUMED_PATCHES_A_SIDE = 8


@dataclass(frozen=True)
class Layer:
    name: str
    type: str
    parameters: int
    """Includes its children's. If `name` lists several identical layers, this counts one."""
    shape: list[int] | None
    """The output shape for one example; None if it varies or the module is never called."""
    children: list["Layer"] = field(default_factory=list)

    def lines(self, stem: str = "", indent: str = "") -> Iterator[tuple[str, "Layer"]]:
        """Each layer of the tree with its drawn branch."""
        yield stem + self.name, self
        for child in self.children:
            last = child is self.children[-1]
            branch, below = ("└─ ", "   ") if last else ("├─ ", "│  ")
            yield from child.lines(indent + branch, indent + below)


@dataclass(frozen=True)
class Description:
    config: dict[str, Any]
    inputs: dict[str, list[int]]
    """The shapes of the one example that `layers` was traced with."""
    layers: Layer
    figures: dict[str, float]
    """FLOPs are those of training, and bytes are for float32."""
    assumed: dict[str, int] = field(default_factory=dict)
    """Sizes that the config leaves to data, where there is none."""
    uncounted: list[str] = field(default_factory=list)
    """Operators whose FLOPs are not known, and are missing from the figures."""


def describe(config: Run | Family | Pretrained, length: int | None = None) -> Description:
    """A run is described on its own data; a lone model on one text of `length`, or one image."""
    if length is not None and not 1 <= length <= MAX_LENGTH:
        raise TzooError(f"--length: expected 1 to {MAX_LENGTH:,}; got {length:,}.")
    if isinstance(config, Run):
        if length:
            raise TzooError("--length: a run takes its length from its data. Set data.length.")
        return _describe_run(config)
    if isinstance(config, Pretrained):
        from tzoo.hub import sources

        config = sources.options_of(config.source, **config.changes)
    if length and config.interface == "vit":
        raise TzooError("--length: this model reads images. Set image_size.")
    assumed = _assumed_sizes(config)
    config = config.changed(assumed)
    length = length or min(config.length_limit or DEFAULT_LENGTH, DEFAULT_LENGTH)
    with within_memory("this model cannot be described", "Try a smaller --length or image."):
        inputs, layers, work = _trace(config, length)
    tokens = sum(getattr(stack, "patches", length) for stack in config.stacks)
    figures = {
        "parameters": layers.parameters,
        "flops_per_token": work.flops / tokens,
        "attention_share": work.attention_flops / work.flops,
        "weight_bytes": FLOAT_BYTES * layers.parameters,
        "activation_bytes_per_example": int(work.saved_bytes),
        **_decoding(config, length),
    }
    return Description(
        {"model": config.dump()}, inputs, layers, figures, assumed, sorted(work.uncounted)
    )


def _decoding(options: Family, length: int) -> dict[str, int]:
    if options.interface == "decoder" and isinstance(options.head, LanguageModel):
        with suppress(TzooError):  # a part of it refuses a cache
            return {"state_bytes": state_bytes(skeleton(options), length)}
    return {}


def _assumed_sizes(options: Any) -> dict[str, int]:
    if options.interface == "dual_encoder":
        return _assumed_sizes(options.image_tower) | _assumed_sizes(options.text_tower)
    if options.interface == "vit":
        sizes = {"image_size": ASSUMED_PATCHES_A_SIDE * options.patch_size}
    else:
        sizes = {"vocab_size": ASSUMED_VOCABULARY}
    return {key: size for key, size in sizes.items() if getattr(options, key, size) is None}


def _describe_run(run: Run) -> Description:
    setup = prepare(run)
    with within_memory("this run cannot be described", "Try a smaller data.length or data.size."):
        inputs, layers, _ = _trace(setup.options, setup.data.length or 0)
        cost = run_cost(setup)
    hidden = ("plans", "uncounted")
    figures = {name: value for name, value in vars(cost).items() if name not in hidden}
    figures["memory_bytes"] = cost.memory_bytes
    figures |= _decoding(setup.options, setup.data.length or 0)
    if setup.steps:
        figures["steps"] = setup.steps
        figures["run_flops"] = setup.steps * cost.tokens_per_step * cost.flops_per_token
    figures |= setup.data.counts
    return Description(setup.run.dump(), inputs, layers, figures, {}, list(cost.uncounted))


def _trace(options: Family, length: int) -> tuple[dict[str, list[int]], Layer, Work]:
    model = skeleton(options)
    shapes: dict[str, list[int]] = {}  # in the order in which modules finish

    def noting(name: str) -> Callable[..., None]:
        @tokenwise_hook
        def note(module: nn.Module, args: Any, output: Any) -> None:
            if isinstance(output, Tensor):
                shapes.setdefault(name, list(output.shape))

        return note

    for name, module in model.named_modules():
        if not isinstance(module, PositionEncoder):
            module.register_forward_hook(noting(name))
    inputs = example_inputs(options, length)
    if isinstance(options.head, LanguageModel) and length <= LONG:
        # With targets, the logits (which can take gigabytes) are never held whole. Longer inputs
        # are traced without activations anyway, and the loss would loop over very many chunks.
        work = call_cost(model, **inputs, targets=inputs["input_ids"])
        assert model.head
        shapes[""] = [1, length, len(model.head.weights(model.output_table())[0])]
    else:
        work = call_cost(model, **inputs)
    shapes["head"] = shapes[""]
    root = replace(_layer("", model, shapes, _names(model)), name="model")
    return {name: list(value.shape) for name, value in inputs.items()}, root, work


def example_inputs(options: Any, length: int) -> dict[str, Tensor]:
    if options.interface == "dual_encoder":
        return example_inputs(options.image_tower, length) | example_inputs(
            options.text_tower, length
        )
    if options.interface == "vit":
        shape = 1, options.channels or 3, *options.image_shape
        return {"pixel_values": torch.zeros(()).expand(shape)}
    names = ["input_ids", *["decoder_input_ids"] * (options.interface == "seq2seq")]
    return dict.fromkeys(names, torch.zeros(1, length, dtype=torch.long))


def _names(model: Model) -> dict[nn.Module, str]:
    """The name in the config of each module that a registered part built."""
    parts: dict[Any, Part] = {}
    for tower in (module for module in model.modules() if isinstance(module, Model)):
        parts |= {tower: tower.options, tower.head: tower.options.head}
        if stem := getattr(tower.options, "stem", None):
            parts[getattr(tower, "stem", None)] = stem
    for stack in (module for module in model.modules() if isinstance(module, Stack)):
        own = stack.options
        parts |= {encoder: encoder.scheme for encoder in stack.position.each()}
        for block, mixer, feedforward in zip(
            stack.blocks, own.cycled(own.attention), own.cycled(own.feedforward), strict=True
        ):
            parts |= {block: own.block, block.attention: mixer, block.feedforward: feedforward}
            if mixer.takes_projection and not own.projection.is_plain:
                parts[getattr(block.attention, "qkv", None)] = own.projection
    return {module: part.entry().name for module, part in parts.items()}


def _layer(
    path: str, module: nn.Module, shapes: dict[str, list[int]], names: dict[nn.Module, str]
) -> Layer:
    inside = {
        f"{path}.{name}".lstrip("."): child
        for name, child in module.named_children()
        if child in names or next(child.parameters(), None) is not None
    }
    if isinstance(module, nn.ModuleList):
        children = _grouped(inside, shapes, names)
    else:
        called = sorted(inside, key=lambda name: _first(name, list(shapes)))
        children = [_layer(name, inside[name], shapes, names) for name in called]
    kind = names.get(module, type(module).__name__)
    if isinstance(module, Stack):
        shared = f", sharing {len(module.blocks)}" if module.options.layer_groups else ""
        kind = f"{module.options.depth} layers{shared}"
    if isinstance(module, PositionEncoder):  # it acts through hooks, and has no output of its own
        children = []
    size = sum(parameter.numel() for parameter in module.parameters())
    return Layer(path.rpartition(".")[2], kind, size, shapes.get(path), children)


def _first(path: str, finished: list[str]) -> int:
    """When the module at `path`, or one inside it, first ran; last if none did."""
    ran = (index for index, name in enumerate(finished) if f"{name}.".startswith(f"{path}."))
    return next(ran, len(finished))


def _grouped(
    items: dict[str, nn.Module], shapes: dict[str, list[int]], names: dict[nn.Module, str]
) -> list[Layer]:
    """One layer for each set of items that are alike, named by their indices."""
    groups: dict[Any, list[str]] = {}
    for path, item in items.items():
        mixers = [getattr(module, "mixer", None) for module in item.modules()]
        kind = repr(item), repr(mixers), *(names.get(module) for module in item.modules())
        groups.setdefault(kind, []).append(path)
    layers = []
    for paths in groups.values():
        indices = [int(path.rpartition(".")[2]) for path in paths]
        is_run = len(indices) > 2 and indices[-1] - indices[0] == len(indices) - 1
        name = f"{indices[0]}-{indices[-1]}" if is_run else ", ".join(map(str, indices))
        layer = _layer(paths[0], items[paths[0]], shapes, names)
        layers.append(replace(layer, name=name + " (each)" * (len(paths) > 1)))
    return layers
