"""A model as functions from named tensors to named tensors, which is what an ONNX file holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tzoo.core.errors import TzooError, suggest
from tzoo.deploy.past import Axes, CacheLayout
from tzoo.models.base import Model

_TEXT: Axes = ("batch", "sequence")
_TARGET: Axes = ("batch", "target")
FURTHER_INPUTS: dict[str, Axes] = {
    "global_attention_mask": _TEXT,
    "prefix_lengths": ("batch",),
    "decoder_attention_mask": _TARGET,
}


@dataclass
class Graph:
    model: Model
    inputs: dict[str, Axes]
    outputs: dict[str, Axes]
    """The axes of each output, up to the last dynamic one."""
    call: Callable[[dict[str, Tensor]], Sequence[Tensor]]
    part: str = ""
    """The name that its file gets, such as `encoder`. It is empty for the main graph."""

    def module(self) -> nn.Module:
        return _Module(self)

    def sample(self, sizes: Mapping[str, int], seed: int = 0) -> dict[str, Tensor]:
        """Random inputs. The second row is padded on the right and the third on the left."""
        random, drawn = torch.Generator().manual_seed(seed), {}
        options: Any = self.model.options
        for name, axes in self.inputs.items():
            shape = [sizes[axis] if isinstance(axis, str) else axis for axis in axes]
            below = partial(torch.randint, size=shape, generator=random)
            if name == "input_ids":
                drawn[name] = below(options.vocab_size)
            elif name == "decoder_input_ids":
                drawn[name] = below(options.target_vocab_size or options.vocab_size)
            elif name == "token_type_ids":
                drawn[name] = below(options.token_types)
            elif name == "global_attention_mask":
                drawn[name] = (below(8) == 0).long()
            elif name == "prefix_lengths":
                drawn[name] = below(sizes["sequence"] + 1)
            elif name.endswith("attention_mask"):
                drawn[name] = mask = torch.ones(shape, dtype=torch.long)
                mask[1::3, (shape[1] + 1) // 2 :] = mask[2::3, : shape[1] // 3] = 0
            else:
                drawn[name] = torch.randn(shape, generator=random)
        return drawn


class _Module(nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.model, self.call = graph.model, graph.call

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.call(inputs))


def graphs_of(model: Model, cache: bool, further: Sequence[str]) -> list[Graph]:
    """Returns the graphs to export, the main one first."""
    options: Any = model.options
    family = options.interface
    if family not in _FAMILIES:
        raise TzooError(
            f"the family '{options.entry().name}' cannot be exported to ONNX. Use tzoo.save."
        )
    if getattr(options, "hops", 0):
        raise TzooError("hops cannot be exported to ONNX: they read packed rows. Use tzoo.save.")
    if cache and not (options.causal and options.head.entry().name == "lm"):
        raise TzooError("cache: only a model that writes text has one. Leave it out.")
    graphs = _FAMILIES[family](model, cache)
    for name in further:
        _require_input(model, name, cache)
        graphs[0].inputs[name] = FURTHER_INPUTS[name]
    return graphs


def _require_input(model: Model, name: str, cache: bool) -> None:
    options = model.options
    if name not in FURTHER_INPUTS:
        raise TzooError(f"inputs: there is no input '{name}'. {suggest(name, FURTHER_INPUTS)}")
    reads = {
        "global_attention_mask": not (options.images or cache),
        "prefix_lengths": options.prefix_length is not None,
        "decoder_attention_mask": options.interface == "seq2seq" and not cache,
    }
    if not reads[name]:
        how = " with a cache" * cache
        raise TzooError(f"inputs: this model's export{how} does not read {name}. Leave it out.")


def _whole(model: Model, inputs: dict[str, Axes], along: str | int) -> Graph:
    """One call of the model. `along` is the axis of the tokens under its head."""
    name = "last_hidden_state" if model.head is None else "logits"
    axes = ("batch",) if getattr(model.head, "pooling", None) else ("batch", along)
    return Graph(model, inputs, {name: axes}, lambda given: [model(**given)])


def _text_inputs(model: Any) -> dict[str, Axes]:
    typed = model.options.token_types > 1
    return dict.fromkeys(["input_ids", "attention_mask", *["token_type_ids"] * typed], _TEXT)


def _encoder(model: Model, cache: bool) -> list[Graph]:
    return [_whole(model, _text_inputs(model), "sequence")]


def _vit(model: Any, cache: bool) -> list[Graph]:
    options = model.options
    pixels = "batch", options.channels or 3, *options.image_shape
    return [_whole(model, {"pixel_values": pixels}, options.patches + options.has_cls)]


def _decoder(model: Any, cache: bool) -> list[Graph]:
    if not cache:
        return _encoder(model, cache)
    layout = CacheLayout(model.stack, lambda ids, held: model(ids, cache=held))

    def step(given: dict[str, Tensor]) -> list[Tensor]:
        ids, rest = given["input_ids"], layout.others(given)
        held = layout.cache(given, rest.pop("attention_mask"), ids)
        return [model(**rest, cache=held), *held.present.values()]

    inputs = _text_inputs(model) | {"attention_mask": ("batch", "total")} | layout.past
    return [Graph(model, inputs, {"logits": _TEXT} | layout.present, step)]


def _seq2seq(model: Any, cache: bool) -> list[Graph]:
    source = {"input_ids": _TEXT, "attention_mask": _TEXT}
    if model.options.decoder_reads_source and model.options.num_classes:
        return [_whole(model, source, "sequence")]
    if not cache:
        return [_whole(model, source | {"decoder_input_ids": _TARGET}, "target")]
    stack = model.decoder
    layout = CacheLayout(stack, lambda ids, held: model(ids, None, ids, cache=held))

    def encode(given: dict[str, Tensor]) -> list[Tensor]:
        hidden = model.encode(**given).hidden
        layers = (stack.blocks[stack.options.block_of(i)] for i in range(stack.options.depth))
        return [part for block in layers for part in block.cross_attention.keys_of(hidden)]

    def step(given: dict[str, Tensor]) -> list[Tensor]:
        ids, rest = given["decoder_input_ids"], layout.others(given)
        held = layout.cache(given, None, ids, source_mask=rest.pop("attention_mask"))
        return [model(None, **rest, cache=held), *held.present.values()]

    inputs = {"decoder_input_ids": _TARGET, "attention_mask": _TEXT} | layout.past | layout.cross
    return [
        Graph(model, inputs, {"logits": _TARGET} | layout.present, step),
        Graph(model, source, layout.cross, encode, part="encoder"),
    ]


_FAMILIES: dict[str, Callable[[Model, bool], list[Graph]]] = {
    "encoder": _encoder,
    "decoder": _decoder,
    "seq2seq": _seq2seq,
    "vit": _vit,
}
