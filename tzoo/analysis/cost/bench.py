"""Measured time and memory against length, and where sparse attention starts to pay."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor

from tzoo.analysis.cost.counting import call_cost
from tzoo.analysis.cost.describe import example_inputs
from tzoo.analysis.cost.timing import median_seconds, peak_bytes, training_step
from tzoo.analysis.cost.tracing import LONG, MAX_LENGTH
from tzoo.blocks.cache import Cache
from tzoo.blocks.heads import Classifier
from tzoo.core.errors import TzooError
from tzoo.core.process import preserved
from tzoo.decoding.generate import Decoding
from tzoo.models.base import Family
from tzoo.models.transfer import skeleton
from tzoo.ops.hardware import has_fast_bf16, keeping_freed_memory
from tzoo.training.choices import describe_hardware, pick_device
from tzoo.training.failures import explained
from tzoo.training.memory import capped, host_limit
from tzoo.training.optimizers import AdamW
from tzoo.training.settings import Train

LENGTHS = (256, 512, 1024, 2048, 4096)
PHASES = ("step", "prefill", "decode")
LEAD = 0.95
"""A variant overtakes another once it takes less than this share of its time; the rest is noise."""
PATIENCE_SECONDS = 20
"""After a call this slow, a model is not tried at greater lengths."""
DECODED_TOKENS = 8
STAND_IN_VOCABULARY = 8192
_TIMED_SIDE = (512, 4096)  # on a CPU and on a GPU


@dataclass(frozen=True)
class Measurement:
    name: str
    length: int
    phase: str
    """A training `step`, `prefill` (a forward pass), or `decode` (one further token)."""
    seconds: float
    peak_memory_bytes: int
    """Tensor memory, including the weights and the phase's optimizer state or KV cache."""


@dataclass(frozen=True)
class Crossover:
    name: str
    against: str
    phase: str
    length: int | None
    """From here on it is faster, interpolated between measured lengths; None if it never is."""


@dataclass(frozen=True)
class Bench:
    measurements: list[Measurement]
    crossovers: list[Crossover]
    skipped: list[str]
    setting: dict[str, Any]


def bench(
    models: Mapping[str, Family], lengths: Sequence[int] = LENGTHS, batch_size: int = 1
) -> Bench:
    """Times each model with random weights, and each sparse one made dense too."""
    if not lengths or min(*lengths, batch_size) < 1:
        raise TzooError("lengths and the batch size must be at least 1.")
    if max(lengths) > MAX_LENGTH:
        raise TzooError(f"--lengths: expected at most {MAX_LENGTH:,}; got {max(lengths):,}.")
    device, (models, rivals) = pick_device(Train()), _with_dense_rivals(models)
    precision = "bf16-mixed" if has_fast_bf16(device) else "32-true"
    measured: list[Measurement] = []
    skipped: dict[str, str] = {}
    for length in sorted(set(lengths)):  # models take turns, so that drift in speed hits all alike
        for name, options in models.items():
            if name in skipped:
                continue
            try:
                sized = _sized(options, length)
                with preserved(), keeping_freed_memory(), explained(), capped(device):
                    if length * batch_size > LONG:
                        _refuse_hopeless(sized, length, batch_size, device)
                    found = _measure(name, sized, length, batch_size, device, precision)
            except TzooError as error:
                skipped[name] = f"{name} stops before {length:,}: {str(error).partition('. ')[0]}."
                continue
            measured += found
            if length < max(lengths) and max(each.seconds for each in found) > PATIENCE_SECONDS:
                skipped[name] = f"{name} stops after {length:,}: it takes too long."
    if not measured:
        raise TzooError(f"{' '.join(skipped.values())} Give smaller --lengths or a smaller batch.")
    times = {(m.name, m.phase): {} for m in measured}  # type: ignore[var-annotated]
    for each in measured:
        times[each.name, each.phase][each.length] = each.seconds
    crossovers = [
        Crossover(name, dense, phase, overtakes_at(times[name, phase], times[dense, phase]))
        for name, dense in rivals.items()
        for phase in PHASES
        if (name, phase) in times and (dense, phase) in times
    ]
    setting = {"batch_size": batch_size, "step_precision": precision, **describe_hardware(device)}
    return Bench(measured, crossovers, list(skipped.values()), setting)


def overtakes_at(seconds: Mapping[int, float], rival: Mapping[int, float]) -> int | None:
    """Returns the length from which `seconds` stays faster than `rival`, or None.

    At a length where the rival was not measured, `seconds` counts as faster.
    """
    behind = {n: math.log(t / LEAD / rival[n]) if n in rival else -1 for n, t in seconds.items()}
    lengths = sorted(behind)
    last = max((index for index, n in enumerate(lengths) if behind[n] >= 0), default=None)
    if last is None or last + 1 == len(lengths):
        return lengths[0] if last is None else None
    short, long = lengths[last : last + 2]
    share = behind[short] / (behind[short] - behind[long]) if long in rival else 1
    return round(short * (long / short) ** share)


def _with_dense_rivals(models: Mapping[str, Family]) -> tuple[dict[str, Family], dict[str, str]]:
    """All models to time, and the name of the dense rival of each sparse one."""
    everything, rivals = dict(models), {}
    for name, options in models.items():
        if any(mixer.subquadratic for stack in options.stacks for mixer in stack.attention):
            sides = [
                side
                for side in ("encoder", "decoder", "image", "text")
                if getattr(options, side, None)
            ]
            keys = ["attention", *(f"{side}.attention" for side in sides)]
            dense = options.changed(dict.fromkeys(keys, "dense"))
            known = (other for other, it in everything.items() if it == dense)
            rivals[name] = next(known, f"{name}, made dense")
            everything[rivals[name]] = dense
    return everything, rivals


def _sized(options: Family, length: int) -> Family:
    """Sizes the model for `length` tokens, with placeholders for sizes that data would set."""
    given, changes = options.dump(), {}
    if options.images:
        patch = options.patch_size  # type: ignore[attr-defined]
        changes["image_size"] = patch * max(round(length**0.5), 1)
        changes["patch_size" if options.interface == "vit" else "image.patch_size"] = patch
    if "vocab_size" in given:
        changes["vocab_size"] = given["vocab_size"] or STAND_IN_VOCABULARY
        if (options.length_limit or math.inf) < length + DECODED_TOKENS:
            changes["max_length"] = length + DECODED_TOKENS
    if "classifier" in given["head"]["type"] and not options.num_classes:
        changes["num_classes"] = 2
    return options.changed(changes)


def _refuse_hopeless(options: Family, length: int, rows: int, device: torch.device) -> None:
    """Counts the cost first, since one call could take hours or fill all memory."""
    with torch.enable_grad():
        work = call_cost(skeleton(options), **example_inputs(options, length))
    free = psutil.virtual_memory().available
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else min(free, host_limit())
    if (needed := rows * work.saved_bytes / 2) > free:  # in 16 bits
        raise TzooError(f"a step needs {needed / 2**30:,.0f} GiB or more of memory")
    square = torch.ones(_TIMED_SIDE[device.type == "cuda"], device=device).diag()
    rate = 2 * len(square) ** 3 / median_seconds(lambda: square @ square, device)
    # Products in 16 bits may be several times faster than the timed one.
    if (seconds := rows * work.flops / rate) > 8 * PATIENCE_SECONDS:
        raise TzooError(f"a step would take about {seconds / 60:,.0f} minutes")


def _measure(
    name: str, options: Family, length: int, rows: int, device: torch.device, precision: str
) -> list[Measurement]:
    model, given = options.build().to(device), options.dump()
    inputs: dict[str, Any] = {}
    if options.images:
        length = (given["image_size"] // options.patch_size) ** 2  # type: ignore[attr-defined]
        shape = rows, given["channels"] or 3, given["image_size"], given["image_size"]
        inputs["pixel_values"] = torch.randn(shape, device=device)
    if "vocab_size" in given:
        vocabulary = min(given["vocab_size"], given.get("target_vocab_size") or given["vocab_size"])
        ids = torch.randint(vocabulary, (rows, length), device=device)
        inputs |= dict.fromkeys(["input_ids", *["decoder_input_ids"] * ("decoder" in given)], ids)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    found: list[Measurement] = []

    def loss() -> Tensor:
        if model.head is None:
            return model(**inputs).float().square().mean()
        places = (rows,) if isinstance(options.head, Classifier) else (rows, length)
        return model.loss(**inputs, targets=torch.zeros(places, dtype=torch.long, device=device))

    def measure(phase: str, call: Callable[[], object], held: int = 0, most: int = 30) -> None:
        seconds, peak = median_seconds(call, device, most), peak_bytes(call, device)
        found.append(Measurement(name, length, phase, seconds, weights + held + peak))

    def prefill() -> Cache:
        cache = Cache(length + DECODED_TOKENS)
        model(**inputs, cache=cache, last_only=True)
        return cache

    measure("step", training_step(loss, AdamW().build(model), device, precision), held=2 * weights)
    with Decoding(model).running():
        if options.causal and given["head"]["type"] == "lm":
            measure("prefill", prefill)
            cache, token = prefill(), {key: ids[:, :1] for key, ids in inputs.items()}
            decode = partial(model, **token, cache=cache, last_only=True)
            decode()  # a sliding window drops the prompt from its cache only at this step
            measure("decode", decode, cache.nbytes, most=DECODED_TOKENS - 3)
        else:
            measure("prefill", partial(model, **inputs))
    return found
