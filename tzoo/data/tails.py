"""The splits of running text and of documents, whose fractions are drawn from the end."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.core.notices import Notice
from tzoo.data.base import Data, Needs
from tzoo.data.cache import cached, key_of, mapped
from tzoo.data.corpus import Stream
from tzoo.data.draw import draw, size_notices
from tzoo.data.hashes import among, hash_set
from tzoo.data.history import SeenData, Tail
from tzoo.data.holdout import SPLITS
from tzoo.data.notices import overlap_notices
from tzoo.data.survey import MIN_COPY_LENGTH, PassageIndex, by_content

Spans = np.ndarray
"""Rows of (start, end) in order, which count characters or documents."""


@dataclass
class TextSplits:
    """The splits of some text, and what is known of them."""

    spans: dict[str, Spans] = field(default_factory=dict)
    """The parts of the training text that make each split, if any is held out."""
    learnt: SeenData = field(default_factory=SeenData)
    counts: dict[str, int] = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)

    def streams(self, given: Mapping[str, Stream]) -> dict[str, Stream]:
        found = {**given, **{name: _part(given["train"], at) for name, at in self.spans.items()}}
        return {name: found[name] for name in SPLITS if name in found}

    def record(self, data: Data, needs: Needs) -> None:
        data.earlier, data.learnt = needs.history, self.learnt
        data.counts |= self.counts
        data.notices += self.notices

    def save(self, folder: Path) -> None:
        arrays = self.learnt.arrays() | {f"split.{name}": at for name, at in self.spans.items()}
        for name, values in arrays.items():
            values.astype(np.int64).tofile(folder / name)
        notices = [*map(astuple, self.notices)]
        about = {"arrays": list(arrays), "counts": self.counts, "notices": notices}
        (folder / "about.json").write_text(json.dumps(about))

    @classmethod
    def load(cls, folder: Path) -> "TextSplits":
        about = json.loads((folder / "about.json").read_bytes())
        arrays = {name: mapped(folder / name, "int64") for name in about["arrays"]}
        spans = {n: arrays[f"split.{n}"].reshape(-1, 2) for n in SPLITS if f"split.{n}" in arrays}
        notices = [Notice(*each) for each in about["notices"]]
        return cls(spans, SeenData.from_arrays(arrays), about["counts"], notices)


def divide(
    streams: Mapping[str, Stream], fractions: Mapping[str, float], needs: Needs
) -> TextSplits:
    """Holds out `fractions` of the training stream. Only a cold cache reads the text for it."""

    def build(folder: Path) -> None:
        division = TextSplits()
        if "train" in streams:
            divider = _divide_documents if streams["train"].documents else _divide_running
            division = divider(streams["train"], fractions, needs)
        for name, stream in division.streams(streams).items():
            if name in fractions and needs.format > 1:
                division.counts[f"{name}/in_train"] = 0
            elif name != "train" and (division.learnt or needs.history):
                _note_overlap(division, name, stream, needs.history)
        division.save(folder)

    keys = {name: stream.key for name, stream in streams.items()}
    content = [keys, fractions, needs.history.fingerprint, needs.format]
    return TextSplits.load(cached("divisions", content, build))


def _last(total: int, fractions: Mapping[str, float]) -> dict[str, Spans]:
    """The last characters or documents, with `test` after `val`."""
    found, tail, end = {}, 0.0, total
    for name in reversed(list(fractions)):
        tail += fractions[name]
        start = max(0, min(int(round(total * (1 - tail), 6)), end - 1))
        found[name], end = np.array([[start, end]]), start
    return found | {"train": np.array([[0, end]])}


def _divide_documents(stream: Stream, fractions: Mapping[str, float], needs: Needs) -> TextSplits:
    survey, history, division = PassageIndex(stream), needs.history, TextSplits()
    keys, last = survey.keys, _last(len(survey.keys), fractions)
    rows = {name: np.arange(*spans[0]) for name, spans in last.items()}
    if fractions and needs.format > 1 and len(keys):
        seen = survey.documents_in(history.trained) & ~history.was_held_out(keys)
        barred = seen if seen.any() else np.arange(len(keys)) == 0  # one stays in training
        wanted = {name: len(rows[name]) for name in last if name != "train"}
        rows = draw(np.arange(len(keys))[::-1], keys, wanted, barred, history)
        for name, count in wanted.items():
            got, trained = len(rows[name]), int(seen.sum())
            division.notices += size_notices(name, got, max(count, 1), "documents", trained)
    chosen = {name: np.bincount(at, minlength=len(keys)) > 0 for name, at in rows.items()}
    if fractions:
        borders = np.arange(len(keys) + 1)
        division.spans = {name: _spans_of(each, borders) for name, each in chosen.items()}
    passages = chosen["train"].repeat(np.diff(survey.firsts, append=len(survey.hashes)))
    kept = hash_set(keys[chosen["train"]])
    held_out = {name: hash_set(keys[chosen[name] & ~among(keys, kept)]) for name in fractions}
    division.learnt = SeenData(hash_set(kept, survey.hashes[passages]), held_out)
    return division


def _divide_running(stream: Stream, fractions: Mapping[str, float], needs: Needs) -> TextSplits:
    survey, history = PassageIndex(stream), needs.history
    if not fractions or not len(survey.hashes):
        return TextSplits(learnt=SeenData(hash_set(survey.hashes)))
    borders = np.append(0, survey.sizes.cumsum(dtype=np.int64))
    spans, notices, counts = _last(int(borders[-1]), fractions), list[Notice](), {}
    key = key_of(by_content(stream)[0].key, fractions)
    if needs.format > 1:
        if key in history.tails:
            stored = history.tails[key].spans
            held_out = {name: stored[stored[:, 0] == SPLITS.index(name), 1:] for name in fractions}
        else:
            held_out, notices = _unseen_tail(survey, borders, spans, history)
        train, removed = _without_copies(survey, borders, held_out)
        spans, counts = held_out | {"train": train}, {"train/copies_removed": removed}
        if removed > _size(train) / 100:
            text = f"{removed:,} characters are left out, as they are copies of held-out text."
            notices.append(Notice("changed", "train", text))
    trained = hash_set(survey.hashes[_touched(spans["train"], borders)])
    numbered = np.concatenate([np.insert(spans[n], 0, SPLITS.index(n), 1) for n in fractions])
    own = survey.hashes[_touched(numbered[:, 1:], borders)]
    tail = Tail(numbered, hash_set(own[~among(own, trained) & ~among(own, history.trained)]))
    tails = {key: tail} if needs.format > 1 else {}
    return TextSplits(spans, SeenData(trained, tails=tails), counts, notices)


def _unseen_tail(
    survey: PassageIndex, borders: np.ndarray, last: Mapping[str, Spans], history: SeenData
) -> tuple[dict[str, Spans], list[Notice]]:
    """Returns the spans `last` if the model has not seen them, or else the last unseen text."""
    tail = {name: spans for name, spans in last.items() if name != "train"}
    known = among(survey.hashes, history.trained) & (survey.weights > 0)
    seen = survey.copied(known)
    if not (seen & known)[_touched(np.concatenate(list(tail.values())), borders)].any():
        return tail, []
    # A short line is a copy too, unless it is one that recurs, such as a speaker's name.
    _, group, counts = np.unique(survey.hashes, return_inverse=True, return_counts=True)
    seen = survey.widened(seen | known & (counts[group] == 1))
    unseen = _spans_of(~seen, borders)
    end = _size(unseen)
    share = min(1, end / max(1, sum(map(_size, tail.values()))))
    found, notices, trained = {}, [], int(borders[-1]) - end
    for name, spans in tail.items():
        size = round(_size(spans) * share)
        found[name], end = _slice(unseen, max(0, end - size), end), end - size
        notices += size_notices(name, _size(found[name]), _size(spans), "characters", trained)
    return found, notices


def _without_copies(
    survey: PassageIndex, borders: np.ndarray, held_out: Mapping[str, Spans]
) -> tuple[Spans, int]:
    """All that is neither held out nor a copy of what is, and the size of those copies."""
    taken = np.concatenate(list(held_out.values()))
    touched = _touched(taken, borders)
    copies = survey.copied(among(survey.hashes, hash_set(survey.hashes[touched])) & ~touched)
    removed = _spans_of(copies & ~touched, borders)
    train = _complement(np.concatenate([taken, removed]), int(borders[-1]))
    if _size(removed) > _size(train):
        name = list(held_out)[-1]
        raise TzooError(
            f"data.{name}: the text repeats itself, so most of it is a copy of the part that would "
            f"be held out. Remove the repeats, give data.{name} a file, or set it to 0."
        )
    return train, _size(removed)


def _note_overlap(division: TextSplits, name: str, stream: Stream, history: SeenData) -> None:
    survey = PassageIndex(stream)
    if stream.documents:
        now, before = (survey.documents_in(it.trained) for it in (division.learnt, history))
        count = int((found := now | before).sum())
        amount = f"{count:,} of its {len(found):,} documents"
    else:
        now, before = (among(survey.hashes, it.trained) for it in (division.learnt, history))
        found = survey.copied(now | before) & (survey.weights > 0)
        count = int((found & (survey.weights >= MIN_COPY_LENGTH)).sum())
        amount = f"{survey.sizes[found].sum():,} of its {survey.sizes.sum():,} characters"
    division.counts[f"{name}/in_train"] = count
    division.notices += overlap_notices(name, amount, found.any(), (found & ~now).any())


def _size(spans: Spans) -> int:
    return int(np.diff(spans).sum())


def _spans_of(chosen: np.ndarray, borders: np.ndarray) -> Spans:
    """The runs of chosen items, where item i lies from `borders[i]` to `borders[i + 1]`."""
    return borders[np.flatnonzero(np.diff(chosen, prepend=False, append=False))].reshape(-1, 2)


def _touched(spans: Spans, borders: np.ndarray) -> np.ndarray:
    """The items that lie in `spans`, wholly or in part."""
    spans = spans[spans[:, 0] < spans[:, 1]]
    opened = np.bincount(borders.searchsorted(spans[:, 0], "right") - 1, minlength=len(borders))
    closed = np.bincount(borders.searchsorted(spans[:, 1]), minlength=len(borders))
    return (opened - closed).cumsum()[:-1] > 0


def _complement(spans: Spans, total: int) -> Spans:
    ordered = spans[np.lexsort(spans.T[::-1])]
    gaps = np.concatenate([[0], ordered.flatten(), [total]]).reshape(-1, 2)
    return gaps[gaps[:, 0] < gaps[:, 1]]


def _slice(spans: Spans, start: int, end: int) -> Spans:
    """The part of `spans` from `start` to `end`, counted as if they lay end to end."""
    sizes = np.diff(spans)
    before = sizes.cumsum()[:, None] - sizes
    cut = spans[:, :1] + (np.array([start, end]) - before).clip(0, sizes)
    return cut[cut[:, 0] < cut[:, 1]]


def _part(whole: Stream, spans: Spans) -> Stream:
    key = key_of(whole.key, spans.tolist())
    return Stream(partial(_read_part, whole, spans), key, whole.documents)


def _read_part(whole: Stream, spans: Spans) -> Iterator[str]:
    pending, at = spans.tolist()[::-1], 0
    for text in whole.read():
        end = at + (1 if whole.documents else len(text))
        while pending and pending[-1][0] < end:
            first, last = pending[-1]
            if first < last:
                yield text if whole.documents else text[max(0, first - at) : last - at]
            if last > end:
                break
            pending.pop()
        if not pending:
            return
        at = end
