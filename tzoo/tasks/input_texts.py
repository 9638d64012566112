"""From a user's texts to the ids that a trained model reads."""

from typing import Any, NamedTuple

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
    tokenizer = model.tokenizer
    assert tokenizer
    frame = tokenizer.frame(paired=len(texts) > 1)
    texts = [text.strip() if tokenizer.strips else text for text in texts]
    first, second = (tokenizer.encode(text, framed=False) for text in [*texts, ""][:2])
    whole = len(first) + len(second) + len(frame)
    counts = frame.shares(len(first), len(second), limit or whole)
    opening = [*frame.before, *frame.kept(first, counts[0]), *frame.between]
    closing = [*frame.kept(second, counts[1]), *frame.after]
    types = [0] * len(opening) + [frame.second_type] * len(closing) if len(texts) > 1 else None
    return Encoded(opening + closing, types, len(opening) + len(closing) < whole)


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
