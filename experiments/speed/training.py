"""Training against the best peer, and against a bare loop."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import peers
from figures import Figure, Settings, leads, memory_shares
from harness import DEVICE, Timing, race
from loops import Field, bare_loop, lasting, tzoo_train
from workload import Workload

DECODER = Workload()
MASKED_LM = Workload("encoder", dropout=0.1, attention_dropout=0.1)
VIT = Workload("vit", dim=192, depth=6, heads=3, length=32, batch=64)
SEQ2SEQ = Workload(
    "seq2seq",
    dim=128,
    batch=128,
    expansion=2,
    activation="relu",
    dropout=0.3,
    position="sinusoidal",
    data={"type": "multi30k", "tokenized": True, "tokenizer": {"type": "bpe", "vocab_size": 10000}},
)
WINDOW = Workload(length=8192, batch=1, attention={"type": "sliding_window", "window": 256})

_TEXT_PEERS = {"transformers": peers.transformers, "x-transformers": peers.x_transformers}
_USUAL = ("default", "bf16", "tuned", "tuned, plain attention")
_LEAN = {"accumulate: 4": {"accumulate": 4}, "checkpointing": {"activation_checkpointing": True}}
_TURNS, _PAIRS_STEPS = 5, 8


def against_peers(
    title: str,
    work: Workload,
    libraries: Mapping[str, Callable[..., peers.Peer]],
    settings: Settings,
    tunings: Sequence[str] = _USUAL,
    repeats: int = 3,
    warmup: int = 3,
    per_epoch: bool = False,
    options: Mapping[str, Mapping[str, int]] = {},
    without: Sequence[str] = (),
) -> dict[str, Timing]:
    field, turns = Field(settings.sized(work), settings.scratch), settings.turns or _TURNS
    tokens = sum(field.tokens) if per_epoch else None
    if per_epoch:
        steps = len(field.batches)
        repeats = math.ceil(steps / turns) if settings.whole_epoch else repeats
        title += f" of {steps} steps, scaled by real tokens from {turns} turns of {repeats}"
    contenders = {"tzoo": field.ours()}
    if DEVICE.type == "cuda":  # where only a long run is compiled
        contenders["tzoo, short run"] = field.ours(warmup + turns * repeats)
    contenders |= {f"tzoo, {name}": field.ours(**changes) for name, changes in options.items()}
    for name, make in libraries.items():
        contenders |= {f"{name} {tuning}": field.peer(make, tuning) for tuning in tunings}
    contenders = {name: each for name, each in contenders.items() if name not in without}
    return race(title, settings.chosen(contenders), turns, repeats, warmup, tokens)


def decoder(settings: Settings) -> list[Figure]:
    """A decoder's step: 4 layers, dim 256, 16 rows of 256 tokens, 8,192 words."""
    timings = against_peers("Decoder step", DECODER, _TEXT_PEERS, settings, options=_LEAN)
    return leads("decoder", timings, 1.5, 2) + memory_shares("decoder memory", timings, 0.6, 0.5)


def masked_lm(settings: Settings) -> list[Figure]:
    """BERT's step at the decoder's size, with dropout 0.1 and 15% of the tokens masked."""
    timings = against_peers("Masked-LM step", MASKED_LM, _TEXT_PEERS, settings, options=_LEAN)
    shares = memory_shares("masked_lm memory", timings, 0.6, 0.5)
    return leads("masked_lm", timings, 2, 2.5) + shares


def vit(settings: Settings) -> list[Figure]:
    """A ViT's step: 6 layers, dim 192, 64 images of 32 pixels in patches of 4."""
    return leads("vit", against_peers("ViT step", VIT, {"timm": peers.timm}, settings), 1.5, 2)


def seq2seq(settings: Settings) -> list[Figure]:
    """An epoch of Transformer-Tiny on Multi30k. The peers take shuffled, padded batches."""
    libraries = {"nn.Transformer": peers.torch_transformer, "x-transformers": peers.x_transformers}
    # On a CPU, torch's fused attention is several times slower on short rows in bf16.
    tunings = ("default", "bf16, plain attention", "tuned, plain attention")
    tunings += ("bf16", "tuned") * (DEVICE.type == "cuda")
    # These compile again for each new length, for half a minute.
    without = ("x-transformers tuned", "x-transformers tuned, plain attention")
    pace = {"repeats": _PAIRS_STEPS, "warmup": 4, "per_epoch": True}
    timings = against_peers(
        "Multi30k epoch", SEQ2SEQ, libraries, settings, tunings, **pace, without=without
    )
    return leads("seq2seq", timings, 2, 3)


def window(settings: Settings) -> list[Figure]:
    """The decoder's step on one row of 8,192 tokens, with a causal window of 256."""
    plugged = "x-transformers + local-attention"
    libraries = {"x-transformers": peers.x_transformers_masked, plugged: peers.x_transformers_local}
    timings = against_peers("Window step", WINDOW, libraries, settings, ("bf16", "tuned"), 1, 2)
    alone = {name: timing for name, timing in timings.items() if not name.startswith(plugged)}
    helped = {name: t for name, t in timings.items() if name.startswith(("tzoo", plugged))}
    return leads("window", alone, 3, 5) + leads("window", helped, None)


def loop(settings: Settings) -> list[Figure]:
    """The time of `tzoo.train`'s step as a multiple of a bare loop's over the same model."""
    turns, figures = settings.turns or 12, []
    large = settings.sized(DECODER).run(settings.scratch)
    for name, run, repeats in (("shakespeare", "shakespeare", 10), ("decoder", large, 2)):
        if not settings.wants(name):
            continue
        overrides = lasting(3 + turns * repeats)
        contenders = {
            "bare loop": partial(bare_loop, run, overrides),
            "tzoo.train": partial(tzoo_train, run, overrides, settings.scratch),
        }
        timings = race(f"Loop, {name}", contenders, turns, repeats, warmup=3)
        ratios = timings["bare loop"].lead_over(timings["tzoo.train"])
        figures.append(Figure(f"loop, {name}", "bare loop", ratios, 1.05, 1.02, "x", True, timings))
    return figures
