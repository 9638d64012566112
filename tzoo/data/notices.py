"""The wording of what data reports: cut, unknown and overlapping."""

from collections.abc import Iterable, Sequence

from tzoo.core.notices import Notice

MOST_NAMED = 12


def overlap_notices(split: str, amount: str, overlaps: bool, earlier: bool) -> list[Notice]:
    where = "this or an earlier run of the model" if earlier else "this run"
    text = (
        f"{amount} are also in the training data of {where}, so its scores are too good. "
        "If the files are yours, remove the copies."
    )
    return [Notice("overlap", split, text)] if overlaps else []


def unknown_notices(split: str, count: int, texts: Iterable[str], side: str = "") -> list[Notice]:
    """`texts` are the stretches that the vocabulary cannot spell; `side` says of what."""
    listed = _listed(texts)
    effect = "write" if side in ("targets", "answers") else "read"
    text = (
        f"{count:,} tokens of its {side or 'text'} are unknown to the tokenizer"
        f"{f': {listed}' if listed else ''}. The model cannot {effect} them. Replace them, or use "
        "a tokenizer that spells any text, such as bpe or byte."
    )
    return [Notice("unknown", split, text)] if count else []


def lost_notices(split: str, count: int, characters: Iterable[str], side: str) -> list[Notice]:
    text = (
        f"{count:,} of its {side} hold characters that the tokenizer drops or replaces: "
        f"{_listed(characters)}. The model cannot write them, and loss and accuracy do not count "
        "them. Replace them, or use a tokenizer that spells any text, such as bpe or byte."
    )
    return [Notice("unknown", split, text)] if count else []


def absent_class_notices(split: str, classes: Sequence[str]) -> list[Notice]:
    text = (
        f"It holds no example of {_listed(classes)}, so its scores say nothing of "
        f"{'that class' if len(classes) == 1 else f'those {len(classes):,} classes'}. "
        "Add examples, or hold out more."
    )
    return [Notice("unknown", split, text)] if classes else []


def unlearnt_label_notices(labels: Sequence[str]) -> list[Notice]:
    text = f"No row has the label {_listed(labels)}, so it is not learnt. Add examples, or mend it."
    return [Notice("unknown", "train", text)] if labels else []


def cut_notices(
    split: str, count: int, total: int, what: str, length: int, longest: int, limit: int | None
) -> list[Notice]:
    fix = "The model has no more positions." if length == limit else "Raise data.length."
    text = (
        f"{count:,} of its {total:,} {what} are cut to {length:,} tokens; "
        f"the longest has {longest:,}. {fix}"
    )
    return [Notice("cut", split, text)] if count else []


def _listed(texts: Iterable[str]) -> str:
    named = list(dict.fromkeys(texts))
    listed = " ".join(repr(text[:20]) for text in named[:MOST_NAMED])
    return listed + " and others" * (len(named) > MOST_NAMED)
