"""From a user's texts to the ids that a trained model reads."""

from typing import Any, NamedTuple

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.data.tokenizer import Tokenizer
from tzoo.data.tokenizer_types import ROLES
from tzoo.models.base import Model


class Encoded(NamedTuple):
    ids: list[int]
    types: list[int] | None = None
    truncated: bool = False


def encode(model: Model, texts: list[str], limit: int | None) -> Encoded:
    """Encodes as in training: with special tokens, and truncating the longer text first."""
    return encode_all(model, [texts], limit)[0]


def encode_all(model: Model, inputs: list[list[str]], limit: int | None) -> list[Encoded]:
    """`encode` for many inputs, each of one text or two, in one call of the tokenizer."""
    tokenizer = model.tokenizer
    assert tokenizer
    if not inputs:
        return []
    frames = {count: tokenizer.frame(paired=count > 1) for count in {*map(len, inputs)}}
    plain = [text.strip() if tokenizer.strips else text for texts in inputs for text in texts]
    ids, sizes = tokenizer.encode_many(plain)
    encoded, rows = (each.tolist() for each in np.split(ids, sizes.cumsum()[:-1])), []
    for texts in inputs:
        frame, paired = frames[len(texts)], len(texts) > 1
        first, second = next(encoded), next(encoded) if paired else []
        if cut := bool(limit and len(first) + len(second) + len(frame) > limit):
            counts = frame.shares(len(first), len(second), limit or 0)
            first, second = frame.kept(first, counts[0]), frame.kept(second, counts[1])
        opening, closing = [*frame.before, *first, *frame.between], [*second, *frame.after]
        types = [0] * len(opening) + [frame.second_type] * len(closing) if paired else None
        rows.append(Encoded(opening + closing, types, cut))
    return rows


def encode_masked(tokenizer: Tokenizer, texts: list[str]) -> list[Encoded]:
    """Encodes texts with special tokens, and with the tokenizer's mask token for each `[MASK]`."""
    if tokenizer.reads_special:
        own = tokenizer.roles["mask"]
        return [Encoded(tokenizer.encode(text.replace(ROLES["mask"], own))) for text in texts]
    space = " " * tokenizer.joins_spaces
    frame, mask, rows = tokenizer.frame(), tokenizer.mask_id, []
    for text in texts:
        *befores, last = text.replace(tokenizer.roles["mask"], ROLES["mask"]).split(ROLES["mask"])
        ids = []
        for before in befores:
            ids += [*tokenizer.encode(before.removesuffix(space), framed=False), mask]
        ids += tokenizer.encode(last, framed=False)
        rows.append(Encoded([*frame.before, *ids, *frame.after]))
    return rows


def strings(given: Any, number: int, counts: tuple[int, ...] | None = None) -> list[str]:
    parts = list(given) if isinstance(given, tuple | list) else [given]
    if not all(isinstance(part, str) for part in parts) or (counts and len(parts) not in counts):
        raise TzooError(f"input {number}: this model reads text, and got {str(given)[:60]}.")
    try:
        "".join(parts).encode()
    except UnicodeError:
        raise TzooError(f"input {number}: is not UTF-8 text. Convert it first.") from None
    return parts
