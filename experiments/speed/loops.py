"""The training loops that race: `tzoo.train`, a peer's, and a bare loop over tzoo's model.

Only tzoo's pay for making batches and for clipping gradients. A peer takes ready batches of the
same data from memory, and leaves the C library's allocator as it is, which tzoo does not. Each side
counts its memory from after its imports, the compiler's included, so the model, its gradients, the
optimizer and the activations all count.
"""

import io
import itertools
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness import DEVICE, Contender, Ticks
from peers import Peer
from workload import Workload

import tzoo
from tzoo.ops.hardware import keep_freed_memory
from tzoo.training.choices import choose
from tzoo.training.config import read_run
from tzoo.training.setup import Setup, prepare

LONG_RUN = 100_000  # steps, which is long enough for tzoo to compile by default on a GPU
_RANDOM_BATCHES = 16
Run = str | Mapping[str, Any]


class Tuning(NamedTuple):
    bf16: bool = False
    """Autocast, and fused AdamW."""
    compile: bool = False
    fused_attention: bool | None = None


TUNINGS = {
    "default": Tuning(),
    "bf16": Tuning(True, False, True),
    "bf16, plain attention": Tuning(True, False, False),
    "tuned": Tuning(True, True, True),
    "tuned, plain attention": Tuning(True, True, False),  # which can be faster on a CPU
}


def lasting(steps: int) -> dict[str, int]:
    """Overrides for a run that neither validates nor ends within `steps` steps."""
    return {"train.steps": steps + 1, "train.eval_every": steps + 1}


def _begin(ticks: Ticks) -> None:
    import_module("torch._inductor.compile_fx")
    ticks.begin()


def _note(ticks: Ticks, model: torch.nn.Module, bf16: bool, compiled: bool) -> None:
    ticks.notes["parameters"] = f"{sum(p.numel() for p in model.parameters()):,}"
    ticks.notes["runs in"] = ("bf16" if bf16 else "float32") + ", compiled" * compiled


def tzoo_train(run: Run, overrides: Mapping[str, Any], scratch: Path, ticks: Ticks) -> None:
    import_module("tzoo.training.fitting")
    from lightning.pytorch import Callback

    class Pace(Callback):
        def on_train_start(self, trainer: Any, learner: Any) -> None:
            learner.logs_to_lightning = False  # as in a run without callbacks
            _note(ticks, learner.model, "16" in trainer.precision, learner.compiles)

        def on_train_batch_start(self, trainer: Any, learner: Any, piece: Any, _: int) -> None:
            if piece.opens_step:
                next(ticks)
            ticks.tokens += piece.tokens

    checked = read_run(run, overrides)  # which imports its parts
    _begin(ticks)
    with redirect_stderr(io.StringIO()):  # the progress bar
        tzoo.train(checked, tempfile.mkdtemp(dir=scratch), callbacks=[Pace()])


def bare_loop(run: Run, overrides: Mapping[str, Any], ticks: Ticks) -> None:
    """The batches, model, loss, clipping and optimizer of `tzoo.train`, and nothing else."""
    checked = read_run(run, overrides)
    _begin(ticks)
    keep_freed_memory()
    setup = prepare(checked)
    model, task, train = setup.build_model().to(DEVICE), setup.run.task, setup.run.train
    choices, optimizer = choose(setup, DEVICE), train.optimizer.build(model)
    if choices.compile:
        model.compile_blocks()
    _note(ticks, model, bf16 := "16" in choices.precision, choices.compile)
    weights = list(model.parameters())
    for step, _ in enumerate(ticks):
        batch = {k: v.to(DEVICE) for k, v in setup.batch("train", *setup.batches[step]).items()}
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bf16):
            loss = task.loss(model, batch, None) / task.count(batch)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in weights], foreach=True)
        if not norm.is_cpu or norm > train.clip:
            torch.nn.utils.clip_grads_with_norm_(weights, train.clip, norm, foreach=True)
        optimizer.step()


def peer_loop(
    make: Callable[..., Peer], work: Workload, tuning: Tuning, file: Path, ticks: Ticks
) -> None:
    warnings.simplefilter("ignore")
    batches = torch.load(file, map_location=DEVICE)
    make(work.toy(), tuning.fused_attention)  # for its imports
    _begin(ticks)
    model, loss_of = make(work, tuning.fused_attention)
    model.to(DEVICE).train()
    _note(ticks, model, tuning.bf16, tuning.compile)
    if tuning.compile:
        loss_of = torch.compile(loss_of, dynamic=work.family == "seq2seq")
    optimizer = torch.optim.AdamW(model.parameters(), fused=tuning.bf16 or None)

    def step(batch: Mapping[str, torch.Tensor]) -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=tuning.bf16):
            loss = loss_of(**batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    if tuning.compile and work.family == "seq2seq":  # long and short sides get graphs of their own
        pairs = [batch for batch, _ in batches]
        sides = torch.tensor([[b[key].shape[1] for key in ("input_ids", "targets")] for b in pairs])
        for direction in itertools.product((-1, 1), repeat=2):
            step(pairs[(sides @ torch.tensor(direction)).argmax()])
    for _, (batch, tokens) in zip(ticks, itertools.cycle(batches), strict=False):
        step(batch)
        ticks.tokens += tokens


def _padded_batch(setup: Setup, step: int) -> dict[str, torch.Tensor]:
    if setup.options.entry().name != "seq2seq":
        return setup.batch("train", *setup.batches[step])
    pairs = dict(setup.data.splits["train"].batch(*setup.batches[step]))
    pairs["targets"] = pairs.pop("target_ids")
    return pairs


class Field:
    """The contenders on one workload."""

    def __init__(self, work: Workload, scratch: Path) -> None:
        self.run, self.scratch = work.run(scratch), scratch
        self.setup = setup = prepare(read_run(self.run, {"train.group_by_length": False}))
        tokenizer = setup.data.tokenizer
        self.work = replace(work, vocab=tokenizer.vocab_size) if tokenizer else work
        steps = setup.batches.per_epoch if work.data else _RANDOM_BATCHES
        self.batches = [_padded_batch(setup, step) for step in range(steps)]
        """The peers': an epoch of real data, shuffled and padded, or a few of random data."""
        self.tokens = [setup.count_tokens(batch) for batch in self.batches]
        self.file = Path(tempfile.mkdtemp(dir=scratch), "batches")
        torch.save(list(zip(self.batches, self.tokens, strict=True)), self.file)

    def ours(self, steps: int = LONG_RUN, **train: int) -> Contender:
        changes = {f"train.{key}": value for key, value in train.items()}
        return partial(tzoo_train, self.run, lasting(steps) | changes, self.scratch)

    def peer(self, make: Callable[..., Peer], tuning: str) -> Contender:
        return partial(peer_loop, make, self.work, TUNINGS[tuning], self.file)
