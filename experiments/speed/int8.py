"""int8 against its peers: GPT-2 beside CTranslate2, BERT-base beside transformers and onnxruntime.

python experiments/speed/int8.py [--bert runs/bert_sst2] [greedy beams bert_1 bert_32 quality]

The peers' converted models are kept in --work. SST-2 is read from $TZOO_DATA/sst2.
"""

import argparse
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from generation import GPT2, WORKLOADS, Workload, request
from harness import race

import tzoo
from tzoo.data.sentences import model_inputs

SENTENCES = {"bert_1": (1, 16), "bert_32": (32, 64)}  # the batch, and how many sentences in all
Batches = list[dict[str, torch.Tensor]]


def prepare_gpt2(work: Path) -> None:
    if not (work / "gpt2_ctranslate2").exists():
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(GPT2).convert(str(work / "gpt2_ctranslate2"), quantization="int8")
    tzoo.save(tzoo.load(f"hf:{GPT2}", quantization="int8"), work / "gpt2_int8")


def prepare_bert(work: Path, source: str) -> None:
    """onnxruntime gets the graph of `transformers`, with its own fusions and its own int8."""
    model = tzoo.load(source)
    tzoo.save(tzoo.quantize(model), work / "bert_int8")
    if (work / "bert_int8.onnx").exists():
        return
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AutoModelForSequenceClassification

    theirs = AutoModelForSequenceClassification.from_pretrained(
        tzoo.export(model, work / "bert"), attn_implementation="eager"
    )
    names, file = ["input_ids", "attention_mask"], str(work / "bert.onnx")
    example = torch.ones(2, 8, dtype=torch.long), torch.ones(2, 8, dtype=torch.long).tril(6)
    axes = {name: {0: "batch", 1: "sequence"} for name in names}
    torch.onnx.export(theirs, example, file, input_names=names, dynamic_axes=axes, dynamo=False)
    fused = optimize_model(file, "bert", model.options.heads, model.options.dim)
    print(
        "onnxruntime's fusions:",
        {k: n for k, n in fused.get_fused_operator_statistics().items() if n},
    )
    fused.save_model_to_file(file)
    untyped = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(file, work / "bert_int8.onnx", per_channel=True, extra_options=untyped)


def our_generator(folder: Path, work: Workload, ticks: Iterator[None]) -> None:
    model = tzoo.load(folder)
    arguments = request(work, model.tokenizer)
    for _ in ticks:
        tzoo.generate(model, **arguments, prompt_lookup_num_tokens=0)


def their_generator(folder: Path, work: Workload, ticks: Iterator[None]) -> None:
    """On the back end that it picks. Forced to MKL on an AMD processor, it is 13 times slower."""
    import ctranslate2

    tokenizer = tzoo.load(folder.with_name("gpt2_int8")).tokenizer
    prompt = map(tokenizer.backend.id_to_token, request(work, tokenizer)["input_ids"][0].tolist())
    generator = ctranslate2.Generator(
        str(folder), compute_type="int8", intra_threads=torch.get_num_threads()
    )
    options = {"min_length": work.tokens, "max_length": work.tokens, "beam_size": work.beams}
    prompts = [list(prompt)]
    for _ in ticks:
        (result,) = generator.generate_batch(prompts, include_prompt_in_result=False, **options)
        assert len(result.sequences_ids[0]) == work.tokens


def our_classifier(source: str | Path, batches: Batches, ticks: Iterator[None]) -> None:
    classify(tzoo.load(source), batches, ticks)


def their_classifier(
    folder: Path, dtype: torch.dtype, batches: Batches, ticks: Iterator[None]
) -> None:
    from transformers import AutoModelForSequenceClassification, logging

    logging.disable_progress_bar()
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype)
    classify(model, batches, ticks)


@torch.inference_mode()
def classify(model: torch.nn.Module, batches: Batches, ticks: Iterator[None]) -> None:
    for _ in ticks:
        for batch in batches:
            model(**batch)


def onnx_classifier(file: Path, batches: Batches, ticks: Iterator[None]) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)
    feeds = [{name: value.numpy() for name, value in batch.items()} for batch in batches]
    for _ in ticks:
        for feed in feeds:
            session.run(None, feed)


def race_generators(name: str, work: Path, turns: int) -> None:
    load, theirs = WORKLOADS[name], work / "gpt2_ctranslate2"
    contenders = {
        "tzoo int8": partial(our_generator, work / "gpt2_int8", load),
        "CTranslate2 int8": partial(their_generator, theirs, load),
    }
    timings = race(name, contenders, turns, repeats=1, warmup=1)
    print("tokens/s:", ", ".join(f"{n} {load.tokens / t.seconds:.1f}" for n, t in timings.items()))


def race_classifiers(name: str, work: Path, source: str, turns: int) -> None:
    size, count = SENTENCES[name]
    table = pd.read_csv(Path(os.environ["TZOO_DATA"], "sst2/dev.tsv"), sep="\t", quoting=3)
    encode = tzoo.load(work / "bert_int8").tokenizer.encode
    rows = [encode(sentence) for sentence in table["sentence"][:count]]
    padded = (
        model_inputs(rows[start : start + size], 0)["input_ids"] for start in range(0, count, size)
    )
    batches = [{"input_ids": ids, "attention_mask": (ids != 0).long()} for ids in padded]
    contenders = {
        "tzoo int8": partial(our_classifier, work / "bert_int8"),
        "tzoo float32": partial(our_classifier, source),
        "transformers float32": partial(their_classifier, work / "bert", torch.float32),
        "transformers bfloat16": partial(their_classifier, work / "bert", torch.bfloat16),
        "onnxruntime float32": partial(onnx_classifier, work / "bert.onnx"),
        "onnxruntime int8": partial(onnx_classifier, work / "bert_int8.onnx"),
    }
    bound = {label: partial(run, batches) for label, run in contenders.items()}
    timings = race(f"{count} sentences in batches of {size}", bound, turns, repeats=1, warmup=1)
    print("sentences/s:", ", ".join(f"{n} {count / t.seconds:.1f}" for n, t in timings.items()))


def report_quality(work: Path, bert: str) -> None:
    """Both sides compute in float32, so that only the rounding to int8 differs."""
    shakespeare = {"type": "shakespeare", "val": 0.015, "length": 1024}
    for full, small, data, metric in (
        (f"hf:{GPT2}", work / "gpt2_int8", shakespeare, "val/perplexity"),
        (bert, work / "bert_int8", {"type": "sst2", "val": 0}, "test/accuracy"),
    ):
        changes = {"data": data, "train.precision": "32-true"}
        before, after = (tzoo.evaluate(source, changes)[metric] for source in (full, small))
        tzoo.save(tzoo.load(full), work / "float32")
        sizes = [sum(f.stat().st_size for f in it.iterdir()) for it in (work / "float32", small)]
        print(
            f"{full}: {metric} {before:.4f} in float32, {after:.4f} in int8; folders of "
            f"{sizes[0] / 1e6:.1f} and {sizes[1] / 1e6:.1f} MB ({sizes[0] / sizes[1]:.2f}x)",
            flush=True,
        )


def main() -> None:
    known = ["greedy", "beams", *SENTENCES, "quality"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(known))
    parser.add_argument("--bert", default="runs/bert_sst2", help="from `tzoo train bert_sst2`")
    parser.add_argument("--work", type=Path, default=Path("runs/int8"))
    parser.add_argument("--turns", type=int, default=5)
    given = parser.parse_args()
    chosen = given.workloads or known
    if unknown := set(chosen) - set(known):
        parser.error(f"no workload named {unknown.pop()}")
    if set(chosen) - set(SENTENCES):
        prepare_gpt2(given.work)
    if set(chosen) - set(WORKLOADS):
        prepare_bert(given.work, given.bert)
    for name in chosen:
        if name in WORKLOADS:
            race_generators(name, given.work, given.turns)
        elif name in SENTENCES:
            race_classifiers(name, given.work, given.bert, given.turns)
        else:
            report_quality(given.work, given.bert)


if __name__ == "__main__":
    main()
