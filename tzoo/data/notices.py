"""The wording of what data reports: cut, unknown and overlapping."""

from collections.abc import Iterable

from tzoo.core.notices import Notice

MOST_NAMED = 12


def overlap_notices(split: str, amount: str, overlaps: bool, earlier: bool) -> list[Notice]:
    where = "this or an earlier run of the model" if earlier else "this run"
    text = (
        f"{amount} are also in the training data of {where}, so its scores are too good. "
        "Remove the copies."
    )
    return [Notice("overlap", split, text)] if overlaps else []


def unknown_notices(split: str, count: int, texts: Iterable[str], side: str = "") -> list[Notice]:
    """`texts` are the stretches that the vocabulary cannot spell; `side` says of what."""
    named = list(dict.fromkeys(texts))
    listed = " ".join(repr(text[:20]) for text in named[:MOST_NAMED])
    listed += " and others" * (len(named) > MOST_NAMED)
    effect = "write" if side in ("targets", "answers") else "read"
    text = (
        f"{count:,} tokens of its {side or 'text'} are unknown to the tokenizer"
        f"{f': {listed}' if listed else ''}. The model cannot {effect} them. Replace them, or use "
        "a tokenizer that spells any text, such as bpe or byte."
    )
    return [Notice("unknown", split, text)] if count else []


def cut_notices(
    split: str, count: int, total: int, what: str, length: int, longest: int, limit: int | None
) -> list[Notice]:
    fix = "The model has no more positions." if length == limit else "Raise data.length."
    text = (
        f"{count:,} of its {total:,} {what} are cut to {length:,} tokens; "
        f"the longest has {longest:,}. {fix}"
    )
    return [Notice("cut", split, text)] if count else []
