"""One text or image as a model's arguments, with a name for each token."""

import copy
from dataclasses import dataclass, field
from os.path import isfile  # unlike pathlib's, it takes a text of any length
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL.Image import Image

from tzoo.blocks.heads import LanguageModel
from tzoo.core.errors import TzooError
from tzoo.data.base import Batch
from tzoo.data.tokenizer import Tokenizer
from tzoo.data.tokenizer_types import ROLES
from tzoo.models.base import Model
from tzoo.models.vit import Vit
from tzoo.tasks.input_texts import encode, encode_masked, strings

MOST_WEIGHTS = 2**26  # over all layers and heads; the page takes a byte for each
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_MOST_PIECES = 8  # the most tokens that are joined to complete a multi-byte character


@dataclass
class InspectedInput:
    arguments: Batch
    tokens: list[str]
    text: str = ""
    decoder_tokens: list[str] = field(default_factory=list)
    """The start token and the output tokens. The decoder reads all but the last."""
    target: str = ""
    image: np.ndarray | None = None
    """Bytes of shape (height, width, channels), as the model saw them."""


def reader_of(model: Model, given: Any) -> tuple[Model, str]:
    """Returns the model or dual-encoder tower that reads `given`, and its prefix for names."""
    if model.options.interface != "dual_encoder":
        return model, ""
    pictured = isinstance(given, Image | Path) or (isinstance(given, str) and isfile(given))  # noqa: PTH113
    side = "image" if pictured else "text"
    tower = copy.copy(getattr(model, side))
    tower.tokenizer, tower.preprocess = model.tokenizer, model.preprocess
    return tower, f"{side}."


def read_input(model: Model, given: Any, target: str | None) -> InspectedInput:
    options = model.options
    writes = options.interface == "seq2seq" and isinstance(options.head, LanguageModel)
    if target is not None and not writes:
        raise TzooError("target: only a seq2seq model that writes text has one. Leave it out.")
    if options.interface == "vit" and model.preprocess:
        return _image(model, cast(Vit, options), given)
    if not (tokenizer := model.tokenizer):
        raise TzooError(
            "this model has no tokenizer or preprocessing. Train it or load one, or pass it "
            "tensors under tzoo.record."
        )
    texts = strings(given, 1, (1, 2))
    if not "".join(texts).strip():
        raise TzooError("the input is empty. Give some text.")
    masked = len(texts) == 1 and "mask" in tokenizer.roles and not options.causal
    if masked and any(mask in texts[0] for mask in (ROLES["mask"], tokenizer.roles["mask"])):
        row = encode_masked(tokenizer, texts)[0]
    else:
        row = encode(model, texts, options.length_limit)
    _refuse_long(model, len(row.ids) + row.truncated, "input")
    shown = InspectedInput({"input_ids": torch.tensor([row.ids])}, names_of(tokenizer, row.ids))
    shown.text = "\n".join(texts)
    if row.types and options.interface != "seq2seq" and getattr(options, "token_types", None):
        shown.arguments["token_type_ids"] = torch.tensor([row.types])
    if options.interface == "seq2seq":
        writer, start = model.target_tokenizer or tokenizer, model.special.start or 0
        read = row.ids if getattr(options, "decoder_reads_source", False) else [start]
        ids = _target(model, writer, shown, target) if writes else [start, *read]
        _refuse_long(model, len(ids) - 1, "target")
        shown.arguments["decoder_input_ids"] = torch.tensor([ids[:-1]])
        if options.prefix_length is not None:
            shown.arguments["prefix_lengths"] = torch.ones(1, dtype=torch.long)
        shown.decoder_tokens, shown.target = names_of(writer, ids), writer.decode(ids)
    return shown


def names_of(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """Each token's text. The bytes of one character are named by it and numbered, as in `猫·2`."""
    names: list[str] = []
    while (start := len(names)) < len(ids):
        ends = range(start + 1, min(start + _MOST_PIECES, len(ids)) + 1)
        texts = [tokenizer.decode(ids[start:end], skip_special=False) for end in ends]
        size = next((n for n, text in enumerate(texts, 1) if not text.endswith(_BROKEN)), 1)
        if size == 1:
            names.append(texts[0] or tokenizer.backend.id_to_token(ids[start]) or f"#{ids[start]}")
        else:
            names += [f"{texts[size - 1]}·{piece + 1}" for piece in range(size)]
    return names


def _target(
    model: Model, writer: Tokenizer, shown: InspectedInput, target: str | None
) -> list[int]:
    if target is not None:
        ids = writer.encode(strings(target, 2, (1,))[0], framed=False)
        ending = [] if model.special.end is None else [model.special.end]
        return [model.special.start or 0, *ids, *ending]
    from tzoo.decoding.generate import generate

    source = shown.arguments["input_ids"].to(next(model.parameters()).device)
    return generate(model, source, do_sample=False)[0].tolist()


def _image(model: Model, options: Vit, given: Any) -> InspectedInput:
    assert model.preprocess
    if not isinstance(given, str | Path | Image):
        raise TzooError("this model reads images. Give a path or a PIL image.")
    _refuse_long(model, options.patches + options.has_cls + options.registers, "image")
    pixels = model.preprocess.pixels(given)
    patches = [f"row {row}, column {column}" for row, column in np.ndindex(options.grid)]
    return InspectedInput(
        {"pixel_values": model.preprocess.normalize(torch.from_numpy(pixels))[None]},
        ["CLS"] * options.has_cls + [f"register {n}" for n in range(options.registers)] + patches,
        text="" if isinstance(given, Image) else Path(given).name,
        image=pixels.transpose(1, 2, 0),
    )


def _refuse_long(model: Model, length: int, what: str) -> None:
    stacks = model.options.stacks
    maps = sum(stack.depth * stack.heads * (1 + crosses) for crosses, stack in enumerate(stacks))
    fitting = int((MOST_WEIGHTS / maps) ** 0.5)
    limit = min(fitting, model.options.length_limit or fitting)
    if length > limit:
        raise TzooError(
            f"the {what} has more than {limit:,} tokens, the most that can be shown for this "
            "model. Shorten it, or pick single layers in Python with tzoo.record."
        )
