"""Greedy decoding with and without guessing ahead, and `transformers` with its own prompt lookup.

python experiments/speed/speculation.py [--dtype bfloat16] [editing summary story ...]
"""

import inspect
import shlex
import textwrap
from functools import partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple
from zlib import crc32

import torch
from generation import SMOL, T5, chosen
from harness import Ticks, race

import tzoo

GREEDY = {"max_new_tokens": 128, "num_beams": 1}


class Workload(NamedTuple):
    model: str
    prompt: str
    draft: str | None = None


def asking(request: str, start: str = "") -> str:
    return f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n{start}"


CODE = inspect.getsource(shlex.quote) + inspect.getsource(textwrap.wrap)
ARTICLE = " ".join(topics["objects"].split()[:250])
WORKLOADS = {
    "editing": Workload(
        SMOL,
        asking(f"Add type hints to this code.\n```python\n{CODE}```", "```python\ndef quote(s:"),
    ),
    "summary": Workload(T5, "summarize: " + ARTICLE),
    "bart_summary": Workload("facebook/bart-large-cnn", ARTICLE),
    "story": Workload(SMOL, asking("Write a story about a lighthouse keeper.")),
    "draft": Workload(
        "google/flan-t5-base",
        "Translate to German: " + " ".join(topics["objects"].split()[5:45]),
        "google/flan-t5-small",
    ),
}


def ours(work: Workload, dtype: torch.dtype, guesses: bool, ticks: Ticks) -> None:
    model = tzoo.load(f"hf:{work.model}", dtype=dtype)
    ids = torch.tensor([model.tokenizer.encode(work.prompt)])
    options: dict[str, Any] = {} if guesses else {"prompt_lookup_num_tokens": 0}
    if guesses and work.draft:
        options["assistant_model"] = tzoo.load(f"hf:{work.draft}", dtype=dtype)
    for _ in ticks:
        note(ticks, ids, tzoo.generate(model, ids, **GREEDY, **options))


def theirs(work: Workload, dtype: torch.dtype, ticks: Ticks) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    kind = "AutoModelForCausalLM" if work.model == SMOL else "AutoModelForSeq2SeqLM"
    load = partial(getattr(transformers, kind).from_pretrained, dtype=dtype)
    model, tokenizer = load(work.model), transformers.AutoTokenizer.from_pretrained(work.model)
    ids = torch.tensor([tokenizer.encode(work.prompt)])
    how = {"assistant_model": load(work.draft)} if work.draft else {"prompt_lookup_num_tokens": 10}
    for _ in ticks:
        note(ticks, ids, model.generate(ids, **GREEDY, **how))


def note(ticks: Ticks, ids: torch.Tensor, output: torch.Tensor) -> None:
    """Equal checksums show that the contenders wrote the same tokens."""
    continues = torch.equal(output[:, : ids.shape[1]], ids)
    new = output[0, ids.shape[1] if continues else 1 :]
    ticks.notes = {"tokens": len(new), "checksum": f"{crc32(new.numpy().tobytes()):08x}"}


def main() -> None:
    names, precision, turns = chosen(__doc__, WORKLOADS)
    for name in names:
        work, dtype = WORKLOADS[name], getattr(torch, precision)
        contenders = {
            "tzoo": partial(ours, work, dtype, True),
            "without guesses": partial(ours, work, dtype, False),
            "transformers": partial(theirs, work, dtype),
        }
        race(f"{name}, {precision}", contenders, turns, repeats=1, warmup=1)


if __name__ == "__main__":
    main()
