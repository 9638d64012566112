"""Training steps of shapes that nobody tuned for, each side at its defaults."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from unittest.mock import patch

import peers
from figures import Figure, Settings, leads
from harness import Worker, race
from loops import LONG_RUN, Field
from workload import Workload

_case = partial(Workload, dim=128, depth=2, vocab=1001)
_DROPOUT = {"dropout": 0.1, "attention_dropout": 0.1}
_FLOAT32 = {"precision": "32-true"}

CASES = {
    "tiny": _case(dim=64, length=17, batch=1, vocab=97),
    "many rows": _case(dim=64, length=17, batch=256, vocab=259),
    "wide": _case(dim=768, heads=12, length=77, batch=3),
    "wide, one short row": _case(dim=768, heads=12, length=17, batch=1),
    "long": _case(dim=64, heads=2, length=4096, batch=1),
    "large vocabulary": _case(dim=96, heads=3, length=100, batch=5, vocab=50257),
    "float32": _case(dim=320, heads=5, length=200, batch=5, **_FLOAT32),
    "float32, tiny": _case(dim=64, length=33, batch=4, **_FLOAT32),
    "rotary": _case(length=333, batch=6, position="rotary"),
    "alibi": _case(length=513, batch=3, position="alibi"),
    "sinusoidal": _case(dim=192, length=50, batch=31, position="sinusoidal"),
    "no position": _case(length=129, batch=9, position="none"),
    "sliding_window": _case(length=1000, batch=2, attention="sliding_window"),
    "prefix": _case(length=150, batch=7, attention="prefix"),
    "top_k": _case(length=250, batch=6, attention="top_k"),
    "lsh": _case(length=2048, batch=1, attention="lsh"),
    "linear": _case(length=700, batch=3, attention="linear"),
    "segment_memory": _case(length=600, batch=3, attention="segment_memory", position="rotary"),
    "encoder": _case("encoder", dim=384, heads=6, length=45, batch=19, vocab=30522, **_DROPOUT),
    "encoder, relative": _case("encoder", length=300, batch=4, position="relative"),
    "longformer": _case("encoder", length=1500, batch=1, attention="longformer"),
    "bigbird": _case("encoder", length=2000, batch=1, attention="bigbird"),
    "seq2seq": _case("seq2seq", length=41, batch=24, position="sinusoidal", dropout=0.1),
    "seq2seq, float32": _case("seq2seq", length=23, batch=3, position="sinusoidal", **_FLOAT32),
    "vit, sinusoidal_2d": _case("vit", dim=64, length=16, batch=256, position="sinusoidal_2d"),
    "vit, rotary_2d": _case("vit", dim=384, heads=6, length=28, batch=5, position="rotary_2d"),
    "neighbourhood": _case("vit", dim=96, heads=3, length=112, batch=2, attention="neighbourhood"),
    "dual_encoder": _case("dual_encoder", length=32, batch=20),
}
_AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}
# The environment of both sides, with its cases. The processor still reports bf16 under `_AVX2`.
MACHINES = (
    ({}, CASES),
    (_AVX2, {"no bf16": _case(dim=256, length=128, batch=8, **_FLOAT32)}),
    ({"CXX": "/nonexistent"}, {"no compiler, long run": _case(dim=256, length=128, batch=8)}),
)
_FLOPS_IN_A_TURN, _MOST_REPEATS, _WARMUP = 1.5e10, 10, 3


def nearest_peer(work: Workload) -> tuple[str, Callable[..., peers.Peer]]:
    """Its attention is dense, except for `top_k`, and timm's positions are always learned."""
    if work.family == "vit":
        return "timm", peers.timm
    if work.family == "seq2seq":
        return "nn.Transformer", peers.torch_transformer
    if work.position == "learned" and work.attention != "top_k":
        return "transformers", peers.transformers
    return "x-transformers", peers.x_transformers


def shapes(settings: Settings) -> Iterator[Figure]:
    """Every pattern, position and family at odd sizes, against the nearest peer at its defaults."""
    turns = settings.turns or 3
    for variables, cases in MACHINES:
        if not (names := list(filter(settings.wants, cases))):
            continue
        with patch.dict(os.environ, variables), Worker() as ours, Worker() as theirs:
            for name in names:
                work = settings.sized(cases[name])
                repeats = min(max(round(_FLOPS_IN_A_TURN / work.flops), 1), _MOST_REPEATS)
                steps = LONG_RUN if "CXX" in variables else _WARMUP + turns * repeats
                field, (peer, make) = Field(work, settings.scratch), nearest_peer(work)
                contenders = {"tzoo": field.ours(steps), peer: field.peer(make, "default")}
                title = f"{name}: dim {work.dim}, length {work.length}, batch {work.batch}"
                timings = race(title, contenders, turns, repeats, _WARMUP, workers=(ours, theirs))
                yield from leads(name, timings, 1)
