"""The targets on one H100. Weights and data are random, so nothing is downloaded."""

from collections.abc import Iterator
from functools import partial

import peers
import torch
import window_attention
from figures import Figure, Settings, leads
from harness import DEVICE, Ticks, race
from loops import Field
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


def _decode(work: Workload, cache: str | None, ticks: Ticks) -> None:
    """By tzoo, or by `transformers` with this `cache`. A static one makes it compile on a GPU."""
    if cache is None:
        model = tzoo.build(work.model(), vocab_size=work.vocab)
        generate = partial(tzoo.generate, model)
    else:
        model, _ = peers.transformers(work)
        generate = partial(
            model.generate, use_cache=True, cache_implementation=cache, pad_token_id=0
        )
    model.to(DEVICE, torch.bfloat16).eval()
    prompt, new = torch.randint(1, work.vocab, (1, _PROMPT), device=DEVICE), work.length // 4
    for _ in ticks:
        ids = generate(prompt, min_new_tokens=new, max_new_tokens=new)
        assert ids.shape == (1, _PROMPT + new)


def decoding(settings: Settings, turns: int) -> list[Figure]:
    """GPT-2 124M in bf16 writes 256 tokens greedily for one prompt."""
    decode = partial(_decode, settings.sized(GPT2))
    caches = {"tzoo": None, "transformers": "dynamic", "transformers, static cache": "static"}
    contenders = {name: partial(decode, cache) for name, cache in caches.items()}
    return leads("GPT-2 decoding", race("GPT-2 decoding", contenders, turns, 1, 3), 3)


def gpu(settings: Settings) -> Iterator[Figure]:
    """GPT-2 training as a share of peak, window attention and decoding, on a CUDA device."""
    if DEVICE.type != "cuda" and not settings.toy:
        raise RuntimeError("PyTorch sees no CUDA device. --toy runs this code on a CPU.")
    for case in (training, window, decoding):
        if settings.wants(case.__name__):
            yield from case(settings, settings.turns or 5)
