"""Recurrent mixers and experts against the same models in transformers."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from figures import Figure, Settings, leads
from harness import Worker, race
from loops import LONG_RUN, Field, Tuning, bare_loop, lasting, peer_loop
from peers import Peer
from torch.nn import functional as F
from workload import Workload

EXPERTS, TOP_K, STATE = 32, 4, 128
_PRECISIONS = {"float32": "32-true", "bf16": "bf16-mixed"}


@dataclass(frozen=True)
class Modern(Workload):
    """A Llama-style decoder around the `part` that is timed."""

    part: str = "gated_delta"
    length: int = 2048
    batch: int = 1

    def model(self) -> dict[str, Any]:
        expert = {"type": "gated", "hidden": self.dim}
        experts = {"type": "moe", "experts": EXPERTS, "top_k": TOP_K, "expert": expert}
        own = {
            "gated_delta": {
                "attention": "gated_delta",
                "feedforward": {"type": "gated", "hidden": 2 * self.dim},
            },
            "mamba2": {"attention": {"type": "mamba2", "state": STATE}, "feedforward": "none"},
            "experts": {"feedforward": experts},
        }
        sizes = {key: getattr(self, key) for key in ("dim", "depth", "heads")}
        return {"type": "decoder", "norm": "rms_norm", "bias": False, **sizes, **own[self.part]}


def transformers(changes: dict[str, Any], work: Modern, _: object = None) -> Peer:
    import transformers as hf

    hf.logging.set_verbosity_error()
    width = work.dim // work.heads
    common = {"vocab_size": work.vocab, "hidden_size": work.dim, "num_hidden_layers": work.depth}
    common |= {"head_dim": width, "tie_word_embeddings": True, "use_cache": False, **changes}
    heads = dict.fromkeys(["num_attention_heads", "num_key_value_heads"], work.heads)
    if work.part == "mamba2":
        config = hf.Mamba2Config(num_heads=2 * work.heads, state_size=STATE, n_groups=1, **common)
    elif work.part == "experts":
        routing = {"num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K}
        config = hf.MixtralConfig(intermediate_size=work.dim, **routing, **heads, **common)
    else:
        for name in ("key", "value"):
            common |= {f"linear_num_{name}_heads": work.heads, f"linear_{name}_head_dim": width}
        common |= {"layer_types": ["linear_attention"] * work.depth, "num_experts": 0}
        config = hf.Qwen3NextConfig(intermediate_size=2 * work.dim, **heads, **common)
    model = hf.AutoModelForCausalLM.from_config(config)

    def loss_of(input_ids: torch.Tensor, targets: torch.Tensor, **_: Any) -> torch.Tensor:
        return F.cross_entropy(model(input_ids).logits.flatten(0, 1), targets.flatten())

    return model, loss_of


# The settings of transformers that change its speed. Each races, and the fastest counts.
_TUNINGS: dict[str, list[dict[str, Any]]] = {
    "gated_delta": [{}],
    "mamba2": [{"chunk_size": 64}, {"chunk_size": 256}],
    "experts": [{"experts_implementation": name} for name in ("grouped_mm", "eager")],
}


def architectures(settings: Settings) -> list[Figure]:
    """A step on 2,048 tokens with gated_delta, mamba2 or 32 experts, against transformers."""
    figures = []
    with Worker() as ours, Worker() as first, Worker() as second:
        for part, (name, precision) in product(_TUNINGS, _PRECISIONS.items()):
            if not settings.wants(title := f"{part}, {name}"):
                continue
            field = Field(settings.sized(Modern(part=part, precision=precision)), settings.scratch)
            contenders = {"tzoo": field.ours()}
            for changes in _TUNINGS[part]:
                make, tuning = partial(transformers, changes), Tuning(bf16=name == "bf16")
                label = " ".join(["transformers", *map(str, changes.values())])
                contenders[label] = partial(peer_loop, make, field.work, tuning, field.file)
            workers = [ours, first, second][: len(contenders)]
            timings = race(title, contenders, settings.turns or 5, repeats=1, workers=workers)
            figures += leads(title, timings, 1.5 if part == "experts" else 2)
    return figures


def growth(settings: Settings) -> list[Figure]:
    """A recurrent layer's time and memory per token at 32,768 tokens, as a multiple of 2,048's."""
    figures = []
    with Worker() as short, Worker() as long:
        for part in filter(settings.wants, ("gated_delta", "mamba2")):
            # As many tokens a step in both, so that only the length of a row differs.
            work = settings.sized(Modern(part=part, depth=1, vocab=256, batch=16))
            works = work, replace(work, batch=1, length=work.batch * work.length)
            runs = {f"{it.batch} x {it.length:,}": it.run(settings.scratch) for it in works}
            steps = lasting(LONG_RUN)
            contenders = {n: partial(bare_loop, run, steps) for n, run in runs.items()}
            turns = settings.turns or 3
            timings = race(f"{part}, by length", contenders, turns, 1, workers=[short, long])
            (against, rows), (_, row) = timings.items()
            ratios = {"time": rows.lead_over(row), "memory": [row.memory / max(rows.memory, 1)]}
            figures += [
                Figure(f"{part}, {cost} of one row", against, values, 1.25, at_most=True)
                for cost, values in ratios.items()
            ]
    return figures
