"""The targets on one H100. Weights and data are random, so nothing is downloaded."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import peers
import torch
import window_attention
from figures import Figure, Settings, leads
from harness import DEVICE, Ticks, race
from loops import LONG_RUN, Field, lasting, tzoo_train
from torch.nn.functional import scaled_dot_product_attention
from workload import Workload

import tzoo

GPT2 = Workload(dim=768, depth=12, heads=12, length=1024, batch=32, vocab=50257)
_PROMPT = 16


def training(settings: Settings, turns: int) -> list[Figure]:
    """GPT-2 124M through `tzoo.train`. The run is long, so it is compiled."""
    field = Field(work := settings.sized(GPT2), settings.scratch)
    peer = field.peer(peers.transformers, "tuned")
    timings = race("GPT-2 step", {"tzoo": field.ours(), "transformers tuned": peer}, turns, 10, 5)
    shares = [100 * work.flops / s / (settings.peak_tflops * 1e12) for s in timings["tzoo"].turns]
    share = Figure("GPT-2 training", f"{settings.peak_tflops:g} TFLOP/s", shares, 45, unit="%")
    return [share, *leads("GPT-2 training", timings, None)]


def packed(settings: Settings, turns: int) -> list[Figure]:
    """The same model on documents of half a row on average, beside running text."""
    work = settings.sized(GPT2)
    running = work.run(settings.scratch)
    text, file = Path(running["data"]["train"]).read_text("utf-8"), settings.scratch / "documents"
    cuts = np.random.default_rng(0).geometric(2 / work.length, len(text)).cumsum()
    cuts = [0, *cuts[cuts < len(text)], len(text)]
    file.write_text("\n".join(text[start:end] for start, end in pairwise(cuts)), "utf-8")
    documents = running | {"data": running["data"] | {"train": str(file), "documents": "lines"}}
    contenders = {
        name: partial(tzoo_train, run, lasting(LONG_RUN), settings.scratch)
        for name, run in {"tzoo": documents, "running text": running}.items()
    }
    timings = race("GPT-2 step, packed", contenders, turns, 10, 10, work.batch * work.length)
    return leads("GPT-2 training on packed text", timings, 0.9)


def _dense(length: int) -> partial[torch.Tensor]:
    return partial(scaled_dot_product_attention, is_causal=True)


def window(settings: Settings, turns: int) -> list[Figure]:
    """Forward and backward in bf16, with a causal window of 256 and 4 heads of 64."""
    length = 512 if settings.toy else 32_768
    contenders = {
        name: partial(window_attention.contender, make, length, torch.bfloat16)
        for name, make in {"tzoo": window_attention.ours, "dense causal SDPA": _dense}.items()
    }
    title = f"window attention, {length:,} tokens"
    return leads(title, race(title, contenders, turns, 20, 3), 8)


def _decode(work: Workload, ours: bool, options: dict[str, object], ticks: Ticks) -> None:
    if ours:
        model = tzoo.build(work.model(), vocab_size=work.vocab)
        generate = partial(tzoo.generate, model, **options)
    else:
        model, _ = peers.transformers(work)
        generate = partial(model.generate, use_cache=True, pad_token_id=0, **options)
    model.to(DEVICE, torch.bfloat16).eval()
    prompt, new = torch.randint(1, work.vocab, (1, _PROMPT), device=DEVICE), work.length // 4
    for _ in ticks:
        ids = generate(prompt, min_new_tokens=new, max_new_tokens=new)
        assert ids.shape == (1, _PROMPT + new)


def decoding(settings: Settings, turns: int) -> list[Figure]:
    """GPT-2 124M in bf16 writes 256 tokens greedily for one prompt."""
    decode = partial(_decode, settings.sized(GPT2))
    contenders = {
        "tzoo": partial(decode, True, {}),
        "tzoo, compiled": partial(decode, True, {"compile": True}),
        "transformers": partial(decode, False, {}),
        # On a GPU, this makes it compile its step and replay it as a CUDA graph.
        "transformers, static cache": partial(decode, False, {"cache_implementation": "static"}),
    }
    timings = race("GPT-2 decoding", contenders, turns, 1, 3)
    plain = {name: timing for name, timing in timings.items() if "static" not in name}
    compiled = {name: timing for name, timing in timings.items() if name != "transformers"}
    return [*leads("GPT-2 decoding", plain, 3), *leads("GPT-2 decoding", compiled, None)]


def comparison(settings: Settings, turns: int) -> list[Figure]:
    """Four small decoders under four seeds, as a whole command. Timing them alone is included."""
    work = settings.sized(Workload(dim=128, length=128, batch=32))
    run = work.run(settings.scratch)
    run["data"]["val"], run["train"]["steps"] = 0.05, 2 if settings.toy else 1500
    positions, seeds = ["rotary", "alibi", "learned", "none"], 1 if settings.toy else 4
    experiment = {"base": run, "grid": {"model.position": positions}, "seeds": seeds}

    def seconds(jobs: int | None) -> float:
        began = time.perf_counter()
        found = tzoo.compare(experiment, tempfile.mkdtemp(dir=settings.scratch), jobs=jobs)
        if found.failures:
            raise RuntimeError(f"{len(found.failures)} trials failed")
        return time.perf_counter() - began

    shared = seconds(None)  # first, so that filling the caches counts against it
    return [Figure("comparison of small models", "one trial at a time", [seconds(1) / shared], 3)]


CASES = (training, packed, window, decoding, comparison)


def gpu(settings: Settings) -> Iterator[Figure]:
    """Training, packed text, a window, decoding and a comparison, on a CUDA device."""
    if DEVICE.type != "cuda" and not settings.toy:
        raise RuntimeError("PyTorch sees no CUDA device. --toy runs this code on a CPU.")
    for case in CASES:
        if settings.wants(case.__name__):
            yield from case(settings, settings.turns or 5)
