"""The `train` section of a run."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from tzoo.core.errors import OptionError
from tzoo.core.options import Choice, Options, as_written
from tzoo.training.adaptation import Lora
from tzoo.training.optimizers import Optimizer
from tzoo.training.schedules import Schedule

BUDGETS = ("steps", "epochs", "tokens", "seconds")
DEFAULT_STEPS = 1000
DEFAULT_BATCH_SIZE = 32
_ELSEWHERE = {
    "lr": "optimizer.lr",
    "ema_decay": "ema",
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "layer_decay": "optimizer.layer_decay",
    "warmup": "schedule.warmup",
    "warmup_steps": "schedule.warmup",
}

Precision = Literal["32-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed"]
_SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "bf16": "bf16-mixed", "16": "16-mixed"}


def _listed(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


def _named(given: Any) -> Any:
    return {"type": given} if isinstance(given, str) else given


class Plugin(Options):
    """One of Lightning's own loggers or callbacks; further keys are its arguments."""

    model_config = ConfigDict(extra="allow")
    type: str
    """Its class, as in `tensorboard` or `LearningRateMonitor`."""


Plugins = Annotated[
    tuple[Annotated[Plugin, BeforeValidator(_named)], ...], BeforeValidator(_listed)
]


class Train(Options):
    """How long to train, with what, and on which devices."""

    steps: NonNegativeInt | None = None
    """Optimizer steps; 0 evaluates without training. With no budget given, 1,000."""
    epochs: PositiveFloat | None = None
    """A budget of passes over the training data."""
    tokens: PositiveInt | None = None
    """A budget of real tokens (or patches) read."""
    seconds: PositiveFloat | None = None
    """A budget of training time, without compilation, evaluation and saving."""
    batch_size: PositiveInt | None = None
    """Examples in a step, over all devices and accumulation; 32 by default."""
    batch_tokens: PositiveInt | None = None
    """Instead of `batch_size`: the most tokens in a step, padding included."""
    group_by_length: bool = True
    """Batches examples of like length together, which saves padding."""
    optimizer: Annotated[Optimizer, Choice("optimizer", default="adamw")] = as_written("adamw")
    """The update rule and its peak learning rate."""
    schedule: Annotated[Schedule, Choice("schedule", default="cosine")] = as_written("cosine")
    """The warm-up and decay of the learning rate."""
    clip: PositiveFloat | None = 1.0
    """The largest gradient norm; null leaves gradients as they are."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The decay of a moving average of the weights, which is what is validated and saved."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Fixes the initial weights, the order of the data, masking and dropout."""

    eval_every: PositiveInt | None = None
    """Steps between validations; by default an epoch, or at most ten a run."""
    eval_batch_size: PositiveInt | None = None
    """Examples evaluated at once on a device; by default a batch divided by `accumulate`."""
    monitor: str | None = None
    """The metric that `keep_best` and `early_stopping` watch; by default the task's main one."""
    keep_best: bool | None = None
    """Ends with the weights that validated best; on by default with `early_stopping`."""
    early_stopping: PositiveInt | None = None
    """Stops after this many validations in a row without a new best."""

    freeze: NonNegativeInt | Annotated[tuple[str, ...], BeforeValidator(_listed)] | None = None
    """Holds still the embeddings and this many layers, or the parameters that match patterns."""
    lora: Lora | None = None
    """Trains low-rank updates, which are merged into the saved model."""

    accelerator: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """By default a CUDA card, or else Apple's GPU (`mps`), or else the CPU."""
    devices: PositiveInt | Literal["auto"] = "auto"
    """Processes on each node; by default every visible GPU, or one on a CPU."""
    strategy: Literal["ddp", "fsdp", "hsdp"] = "ddp"
    """Copies the model to every device, or shards it over all of them or over each node's."""
    accumulate: Annotated[int, Field(ge=1, le=4096)] = 1
    """Splits each device's part of a batch into this many passes, to save memory."""
    activation_checkpointing: bool = False
    """Recomputes each block in the backward pass, to save memory."""
    precision: Literal["auto"] | Precision = "auto"
    """By default `bf16-mixed` if the hardware has it, `16-mixed` on older GPUs, else `32-true`."""
    compile: bool | Literal["auto"] = "auto"
    """By default the blocks are compiled on a GPU, if the run is long enough to repay it."""
    workers: NonNegativeInt | Literal["auto"] = "auto"
    """Processes that prepare batches for each device; by default none on a CPU."""
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints; by default one every ten minutes."""
    keep_every: PositiveInt | None = None
    """Steps between checkpoints that are kept for good; each loads and evaluates as a model."""
    loggers: Plugins = ()
    """Lightning loggers, such as `tensorboard`; `metrics.csv` is always written."""
    callbacks: Plugins = ()
    """Lightning callbacks."""

    @field_validator("precision", mode="before")
    @classmethod
    def _spell_out(cls, given: Any) -> Any:
        return _SHORT_PRECISIONS.get(str(given), given)

    @field_validator("freeze", mode="before")
    @classmethod
    def _say_what_to_freeze(cls, given: Any) -> Any:
        if isinstance(given, bool):
            raise ValueError("expected a number of layers, or patterns such as [embedding]")
        return given

    @field_validator("lora", mode="before")
    @classmethod
    def _switch_lora(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given

    @model_validator(mode="before")
    @classmethod
    def _fill_alternatives(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        for key in given.keys() & _ELSEWHERE.keys():
            raise OptionError(key, f"no option named '{key}'. Write train.{_ELSEWHERE[key]}")
        filled = dict(given)
        for keys, default in ALTERNATIVES.items():
            chosen = [key for key in given if key in keys and given[key] is not None]
            if len(chosen) > 1:
                raise OptionError(chosen[1], f"'{chosen[0]}' is set too. Keep one of the two")
            if not chosen:
                filled[keys[0]] = default
        return filled

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.batch_size and self.devices != "auto" and self.batch_size < self.devices:
            raise OptionError(
                "batch_size",
                f"a batch of {self.batch_size} cannot be split over {self.devices} devices. "
                "It counts examples over all devices: raise it, or use fewer devices",
            )
        if self.shards and self.precision in ("64-true", "16-mixed"):
            raise OptionError(
                "precision", f"{self.strategy} runs in 32-true, bf16-mixed or bf16-true"
            )
        if self.monitor and not self.watches:
            raise OptionError("monitor", "nothing watches it. Set keep_best or early_stopping")
        return self

    @property
    def shards(self) -> bool:
        return self.strategy != "ddp"

    @property
    def keeps_best(self) -> bool:
        return bool(self.early_stopping) if self.keep_best is None else self.keep_best

    @property
    def watches(self) -> bool:
        """Validation decides which weights are kept, or when to stop."""
        return self.keeps_best or bool(self.early_stopping)


ALTERNATIVES = {BUDGETS: DEFAULT_STEPS, ("batch_size", "batch_tokens"): DEFAULT_BATCH_SIZE}
