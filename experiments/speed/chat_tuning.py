"""Steps of tuning SmolLM2-135M-Instruct with LoRA on conversations, against TRL's SFTTrainer.

Both keep their defaults: 8 conversations drawn at random, in bf16 where the hardware has it. TRL
pads them, recomputes activations and scores every token; tzoo packs them and scores the answers.
Both adapt every linear map at rank 8.
Times are for 1,000 tokens of conversations, since the contenders draw different batches.
"""

import argparse
import json
import random
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from harness import DEVICE, Ticks, race
from loops import tzoo_train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def conversations(count: int = 400) -> list[dict[str, Any]]:
    """A question about Python's manual, and one of its paragraphs as the answer."""
    found = [
        (topic, " ".join(paragraph.split()))
        for topic, text in sorted(topics.items())
        for paragraph in text.split("\n\n")
        if 40 <= len(paragraph) <= 600
    ]
    return [
        {
            "messages": [
                {"role": "user", "content": f"What does Python's manual say about {topic}?"},
                {"role": "assistant", "content": paragraph},
            ]
        }
        for topic, paragraph in random.Random(0).sample(found, count)
    ]


def theirs(ticks: Ticks) -> None:
    import datasets
    import peft
    import transformers
    import trl

    class Paced(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            next(ticks)

    class Counting(trl.SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *more: Any) -> Any:
            ticks.tokens += int(inputs["attention_mask"].sum())
            return super().training_step(model, inputs, *more)

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as out:
        trainer = Counting(
            MODEL,
            trl.SFTConfig(out, use_cpu=DEVICE.type == "cpu", disable_tqdm=True),
            train_dataset=datasets.Dataset.from_list(conversations()),
            peft_config=peft.LoraConfig(target_modules="all-linear"),
            callbacks=[Paced()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        ticks.notes["runs in"] = "bf16" if trainer.args.bf16 else "float32"
        trainer.train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=2, help="steps in a turn")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "chats.jsonl")
        file.write_text("\n".join(map(json.dumps, conversations())))
        data = {"type": "chat", "train": str(file), "val": 0}
        run = {"model": {"from": f"hf:{MODEL}"}, "data": data, "train": {"lora": True}}
        contenders = {
            "tzoo": partial(tzoo_train, run, {}, Path(scratch)),
            "TRL": theirs,
        }
        race("1,000 tokens of steps", contenders, given.turns, given.repeats, per_tokens=1000)
