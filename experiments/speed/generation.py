"""Generation against `transformers`, and against the time of the matrix products alone.

python experiments/speed/generation.py [--dtype bfloat16] [greedy beams batch smol t5 ...]
"""

import argparse
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from harness import race

import tzoo
from tzoo.blocks.linear import Linear
from tzoo.data.sentences import model_inputs
from tzoo.ops import cpu_graphs
from tzoo.ops.linear import linear
from tzoo.ops.native.lowering import Lowering
from tzoo.ops.prepacked import PackedWeights

GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = (
    "The old lighthouse keeper climbed the stairs one last time, looked out over the grey sea, "
    "and wondered who would light the lamp when he was gone."
)


class Workload(NamedTuple):
    model: str
    prompts: int
    beams: int
    tokens: int
    """Every contender writes exactly this many for each prompt."""


WORKLOADS = {
    "greedy": Workload(GPT2, 1, 1, 64),
    "beams": Workload(GPT2, 1, 5, 64),
    "batch": Workload(GPT2, 16, 1, 32),
    "smol": Workload(SMOL, 1, 1, 128),
    "t5": Workload(T5, 1, 1, 32),
    "t5_beams": Workload(T5, 1, 5, 32),
    "t5_batch": Workload(T5, 16, 1, 32),
}


def request(work: Workload, tokenizer: Any) -> dict[str, Any]:
    """Prompts of different lengths, padded on the side that `transformers` needs."""
    words, task = SENTENCE.split(), "translate English to German: " * (work.model == T5)
    rows = [tokenizer.encode(task + " ".join(words[: 12 + i])) for i in range(work.prompts)]
    inputs = model_inputs(rows, 0)
    if work.model != T5:
        inputs = {k: v.flip(1) for k, v in model_inputs([row[::-1] for row in rows], 0).items()}
    lengths = {"min_new_tokens": work.tokens, "max_new_tokens": work.tokens}
    return {**inputs, **lengths, "num_beams": work.beams, "pad_token_id": 0}


def ours(work: Workload, dtype: torch.dtype, ticks: Iterator[None]) -> None:
    model = tzoo.load(f"hf:{work.model}", dtype=dtype)
    arguments = request(work, model.tokenizer)
    for _ in ticks:  # these texts repeat themselves, and guessing them would flatter tzoo
        tzoo.generate(model, **arguments, prompt_lookup_num_tokens=0)


def theirs(work: Workload, dtype: torch.dtype, ticks: Iterator[None]) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    kind = "AutoModelForCausalLM" if work.model != T5 else "AutoModelForSeq2SeqLM"
    model = getattr(transformers, kind).from_pretrained(work.model, dtype=dtype)
    arguments = request(work, transformers.AutoTokenizer.from_pretrained(work.model))
    arguments["attention_mask"] = arguments["attention_mask"].long()
    for _ in ticks:
        model.generate(**arguments)


def products(work: Workload, dtype: torch.dtype, ticks: Iterator[None]) -> None:
    """The linear maps of each new token on the kernels that tzoo uses, and no prompt: the limit."""
    model = tzoo.load(f"hf:{work.model}", dtype=dtype)
    stack = model.stack if work.model != T5 else model.decoder
    maps = [
        (module.weight, module.bias)
        for name, module in stack.named_modules()
        if isinstance(module, Linear) and not name.endswith("key_value")
    ] + [(model.output_table(), None)]
    rows = [torch.randn(work.prompts * work.beams, w.shape[1], dtype=dtype) for w, _ in maps]

    def step() -> torch.Tensor:
        for x, (weight, bias) in zip(rows, maps, strict=True):
            linear(x, weight, bias)
        return rows[0]

    with torch.inference_mode(), PackedWeights().applied():
        run = cpu_graphs.record(step, Lowering)[1] if len(rows[0]) == 1 else step
        for _ in ticks:
            for _ in range(work.tokens):
                run()


def chosen(description: str, workloads: Collection[str]) -> tuple[Collection[str], str, int]:
    """The workloads, the dtype and the turns that the command line asks for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(workloads))
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.workloads) - set(workloads):
        parser.error(f"no workload named {unknown.pop()}")
    return given.workloads or workloads, given.dtype, given.turns


def main() -> None:
    names, precision, turns = chosen(__doc__, WORKLOADS)
    for name in names:
        work, dtype = WORKLOADS[name], getattr(torch, precision)
        contenders = {"tzoo": ours, "transformers": theirs, "matmuls alone": products}
        bound = {label: partial(run, work, dtype) for label, run in contenders.items()}
        timings = race(f"{name}, {precision}", bound, turns, repeats=1, warmup=1)
        rates = (f"{n} {work.prompts * work.tokens / t.seconds:.1f}" for n, t in timings.items())
        print("tokens/s:", ", ".join(rates), flush=True)


if __name__ == "__main__":
    main()
