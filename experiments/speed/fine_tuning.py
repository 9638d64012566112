"""Steps of `tzoo train bert_sst2` against `transformers`' Trainer with dynamic padding.

Both take the first steps of an epoch over the same sentences, 16 at a time. Needs SST-2 under
TZOO_DATA. The Trainer keeps its defaults otherwise: float32, fused AdamW, batches drawn at random.
"""

import csv
import math
import os
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import race
from loops import tzoo_train

MODEL, BATCH = "google-bert/bert-base-uncased", 16
TURNS, REPEATS = 5, 5


def sentences() -> list[dict[str, str]]:
    with Path(os.environ["TZOO_DATA"], "sst2/train.tsv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def theirs(ticks: Iterator[None]) -> None:
    import transformers

    class Paced(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            next(ticks)

    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = [{**tokenizer(row["sentence"]), "labels": int(row["label"])} for row in sentences()]
    with tempfile.TemporaryDirectory() as out:
        arguments = transformers.TrainingArguments(
            out,
            num_train_epochs=3,
            per_device_train_batch_size=BATCH,
            warmup_steps=500,
            weight_decay=0.01,
            disable_tqdm=True,
        )
        transformers.Trainer(
            transformers.AutoModelForSequenceClassification.from_pretrained(MODEL),
            arguments,
            transformers.DataCollatorWithPadding(tokenizer),
            rows,
            callbacks=[Paced()],
        ).train()


if __name__ == "__main__":
    steps = math.ceil(len(sentences()) / BATCH)
    with tempfile.TemporaryDirectory() as scratch:
        ours = partial(tzoo_train, "bert_sst2", {}, Path(scratch))
        timings = race("One step", {"tzoo": ours, "Trainer": theirs}, TURNS, REPEATS)
    for name, timing in timings.items():
        epoch = statistics.mean(timing.turns) * steps
        print(f"{name}: {epoch:,.0f} s an epoch of {steps} steps, from {TURNS * REPEATS} of them")
