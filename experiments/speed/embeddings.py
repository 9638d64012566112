"""Races `tzoo.predict` and sentence-transformers on one checkpoint, in float32 at batch size 32."""

import argparse
import pydoc_data.topics
import random
from functools import partial

from harness import DEVICE, Ticks, Worker, race

import tzoo


def passages(count: int, fewest: int, most: int) -> list[str]:
    """Stretches of Python's manual, with this many words."""
    words = [it for it in " ".join(pydoc_data.topics.topics.values()).split() if it[0].isalpha()]
    draw = random.Random(0)
    starts = draw.sample(range(len(words) - most), count)
    return [" ".join(words[start : start + draw.randint(fewest, most)]) for start in starts]


def ours(name: str, texts: list[str], ticks: Ticks) -> None:
    model = tzoo.load(f"hf:{name}").to(DEVICE)
    for _ in ticks:
        tzoo.predict(model, texts)


def theirs(name: str, texts: list[str], ticks: Ticks) -> None:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device=str(DEVICE))
    for _ in ticks:
        model.encode(texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--turns", type=int, default=5)
    given = parser.parse_args()
    cases = {"512 sentences": passages(512, 5, 30), "64 paragraphs": passages(64, 40, 200)}
    with Worker() as first, Worker() as second:
        for title, texts in cases.items():
            contenders = {
                "tzoo": partial(ours, given.model, texts),
                "sentence-transformers": partial(theirs, given.model, texts),
            }
            race(title, contenders, given.turns, repeats=1, warmup=1, workers=(first, second))


if __name__ == "__main__":
    main()
