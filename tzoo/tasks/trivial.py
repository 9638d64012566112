"""Trivial baselines: the records of a model that ignores its input, for any metric."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from tzoo.data.base import IGNORED, Batch
from tzoo.tasks.base import Record, holds_label_sets


class Trivial(NamedTuple):
    how: str
    """Completes "is no better than ...", as in `always answering 'no'`."""
    records: list[Record]


def from_answers(records: Sequence[Record]) -> list[Trivial]:
    """The best constant answers to these very examples, where the records hold their answers."""
    if holds_label_sets(records[0]):
        return _constant_label_sets(records)
    guess = _constant_answer(records)
    return [guess] if guess else []


def _constant_answer(records: Sequence[Record]) -> Trivial | None:
    keys = records[0].keys()
    if "labels" in keys:
        return _commonest_label(records)
    if "value" in keys:
        mean = fmean(record["value"] for record in records)
        guesses = [r | {"estimate": mean, "loss": (r["value"] - mean) ** 2} for r in records]
        return Trivial("always answering the mean", guesses)
    if "reference" in keys:
        text = Counter(record["reference"] for record in records).most_common(1)[0][0]
        gold = keys & {"reference", "references", "weight"}
        guesses = [{key: record[key] for key in gold} | {"hypothesis": text} for record in records]
        for guess, record in zip(guesses, records if "chance_loss" in keys else (), strict=False):
            guess |= {"loss": record["chance_loss"], "count": record["count"]}
        how = "always writing the commonest held-out target" if text else "never answering"
        return Trivial(how, guesses)
    if "blank_loss" in keys:
        return Trivial("drawing blank patches", [r | {"loss": r["blank_loss"]} for r in records])
    if "image_id" in keys:
        # Embeddings this small rank at random, at the loss of an even guess.
        draws = 1e-3 * np.random.default_rng(0).standard_normal((len(records), 2, 8), np.float32)
        pairs = zip(records, draws, strict=True)
        return Trivial("chance", [r | {"image": a, "caption": b} for r, (a, b) in pairs])
    return None


def from_token_counts(
    training: Iterable[Batch], held_out: Iterable[Batch], token_bytes: np.ndarray
) -> Trivial:
    """Each token is guessed by its frequency in some training batches, or evenly without any."""
    seen, asked = (_counts(batches, len(token_bytes)) for batches in (training, held_out))
    shares = (seen + 0.5) / (seen + 0.5).sum()
    record = {
        "loss": -float(asked @ np.log(shares)),
        "count": int(asked.sum()),
        "correct": asked[seen.argmax()].item() if seen.any() else asked.sum() / len(asked),
        "bytes": int(asked @ token_bytes),
    }
    return Trivial("guessing tokens by their frequency" if seen.any() else "chance", [record])


def only_answer(records: Sequence[Record]) -> str | None:
    """The model's answer if it is the same for all examples though the labels vary; else None."""
    if holds_label_sets(records[0]):
        return _only_label_set(records)
    for given, wanted in (("predictions", "labels"), ("hypothesis", "reference")):
        if given in records[0]:
            answers, truths = ({a for r in records for a in _listed(r[k])} for k in (given, wanted))
            return answers.pop() if len(answers) == 1 < len(truths) else None
    return None


def _only_label_set(records: Sequence[Record]) -> str | None:
    answers, truths = ({tuple(it[key]) for it in records} for key in ("predictions", "labels"))
    return ", ".join(answers.pop()) or "(no label)" if len(answers) == 1 < len(truths) else None


def _constant_label_sets(records: Sequence[Record]) -> list[Trivial]:
    """The best constant answers: for micro-F1, the accuracy, the Hamming loss and the loss."""
    total, classes = len(records), len(records[0]["logits"])
    counts = Counter(label for record in records for label in record["labels"])
    ranked, sizes = [it for it, _ in counts.most_common()], np.sort([*counts.values()])[::-1]
    f1 = sizes.cumsum() / (counts.total() + total * np.arange(1, len(sizes) + 1))
    given = ranked[: f1.argmax() + 1] if ranked else []
    answers = [
        {"labels": labels, "predictions": given, "hits": [it for it in labels if it in given]}
        | {"logits": np.zeros(classes), "label_indices": record["label_indices"]}
        for record, labels in ((record, record["labels"]) for record in records)
    ]
    usual = Counter(tuple(record["labels"]) for record in records).most_common(1)[0][1]
    wrong = int(np.minimum(sizes, total - sizes).sum())
    shares = np.concatenate([sizes, total - sizes]) / total
    entropy = -float(sum(share * math.log(share) for share in shares if share)) / classes
    named = ", ".join(f"'{label}'" for label in given[:3]) + " and others" * (len(given) > 3)
    return [
        Trivial(f"always answering {named or 'with no label'}", answers),
        Trivial("always giving the commonest set of labels", [{"correct": usual, "count": total}]),
        Trivial(
            "giving the labels that most examples have",
            [{"wrong": wrong, "decisions": total * classes}],
        ),
        Trivial("guessing labels by their frequency", [{"loss": entropy * total, "count": total}]),
    ]


def _commonest_label(records: Sequence[Record]) -> Trivial | None:
    counts = Counter(label for record in records for label in record["labels"])
    if not counts:
        return None
    commonest, total = counts.most_common(1)[0][0], counts.total()
    top_five = {label for label, _ in counts.most_common(5)}
    guesses = [
        {
            "labels": labels,
            "predictions": [commonest] * len(labels),
            "loss": -sum(math.log(counts[label] / total) for label in labels),
            "count": len(labels),
            "correct": labels.count(commonest),
            "correct_top5": sum(label in top_five for label in labels),
        }
        for labels in (record["labels"] for record in records)
    ]
    return Trivial(f"always answering '{commonest}'", guesses)


def _counts(batches: Iterable[Batch], vocabulary: int) -> np.ndarray:
    counts = torch.zeros(vocabulary, dtype=torch.long)
    for targets in (batch["targets"] for batch in batches):
        counts += targets[targets != IGNORED].bincount(minlength=vocabulary)[:vocabulary]
    return counts.numpy()


def _listed(answer: str | list[str]) -> list[str]:
    return [answer] if isinstance(answer, str) else answer
