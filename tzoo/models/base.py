"""What all families share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypedDict, get_args

import torch
from pydantic import model_validator
from torch import Tensor, nn

from tzoo.blocks.context import AuxLoss
from tzoo.blocks.declarations import overrides
from tzoo.blocks.heads import Head, Predicts, Readout
from tzoo.blocks.hooks import Hooks, through
from tzoo.blocks.initialization import Init
from tzoo.blocks.initialization.authored import with_authors_marked
from tzoo.blocks.layers.base import Layer
from tzoo.blocks.limits import Count
from tzoo.blocks.options import StackOptions
from tzoo.blocks.seeding import seeded
from tzoo.blocks.stack import Stack
from tzoo.core.errors import OptionError, TzooError
from tzoo.core.options import Choice, Part, as_written
from tzoo.data.base import IGNORED, LONGEST
from tzoo.models.metadata import Metadata
from tzoo.models.quantization import to_int8
from tzoo.ops import cross_entropy, onednn
from tzoo.ops.compiling import Compiler
from tzoo.ops.hardware import has_float64
from tzoo.ops.host import on_host, upload
from tzoo.ops.linear import linear
from tzoo.ops.tokens import Tokens, readable

Interface = Literal["encoder", "decoder", "seq2seq", "vit", "dual_encoder"]

# If the mean exceeds this many deviations, float32's resolution exceeds 1e-4 of a deviation.
_FLOAT32_OFFSET = 2**10

initializer: ContextVar[Callable[["Family", "Model"], None] | None] = ContextVar(
    "initializer", default=None
)
"""Stands in for `Family.initialize` while a model is built in shards."""


class ReadOut(TypedDict, total=False):
    """The keywords of a model's call that say what the head returns."""

    targets: Tensor | None
    label_smoothing: float
    z_loss: float
    score: bool
    last_only: bool


class Scores(NamedTuple):
    """Both have the shape of the targets."""

    losses: Tensor
    """The cross-entropy of each target, and 0 where there is none."""
    predictions: Tensor
    """The most likely class, and `IGNORED` where there is no target."""


class Family(Part, StackOptions, ABC):
    """The options of a whole model."""

    kind: ClassVar[str] = "model"
    interface: ClassVar[Interface]
    """Which built-in family's call its model takes. Tasks, decoding and exports go by this."""
    causal: ClassVar[bool] = False
    """The stack under the head reads from left to right."""
    images: ClassVar[bool] = False

    head: Annotated[Head, Choice("head")] = as_written("none")
    """What the model returns. A task sets it."""
    num_classes: Count | None = None
    """The outputs of a classifier. Labelled data sets it."""
    init: Annotated[Init, Choice("init", "normal")] = as_written("normal")
    """How weights start."""
    quantization: Literal["int8"] | None = None
    """Holds matrices and embedding tables in 8 bits. Such a model cannot be trained."""

    @model_validator(mode="before")
    @classmethod
    def _classes_imply_a_classifier(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("num_classes") and "head" not in given:
            return {**given, "head": "classifier"}
        return given

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if getattr(self, "interface", None) not in get_args(Interface):
            known = ", ".join(get_args(Interface))
            raise ValueError(f"{type(self).__name__} must set `interface` to one of {known}")
        self.check_stacks()
        self.refuse_unused_rotation(self.stacks)
        if any(stack.parametrization != self.parametrization for stack in self.stacks):
            raise OptionError("parametrization", "all stacks share one; set it on the model")
        if reason := self.head.conflict(self.causal, self.images):
            raise OptionError("head", f"'{self.head.entry().name}' cannot be used here: {reason}")
        return self

    def check_stacks(self) -> None:
        self.refuse_conflicts(self.causal, self.images)

    def kept_from(self, trained: "Family") -> dict[str, Any]:
        """Returns the trained values of settings that swapping a block would change implicitly."""
        cls = getattr(trained, "has_cls", False)
        changes = getattr(self, "has_cls", False) != cls and not self.head.reads_first_token
        kept: dict[str, Any] = {"cls_token": cls} if changes else {}
        if self.depth != trained.depth:
            base = trained.parametrization.at_depth(trained.depth, self.depth)
            kept |= {"parametrization": base} if base else {}
        return kept

    @property
    def stacks(self) -> tuple[StackOptions, ...]:
        """The options of each stack, the one under the head last."""
        return (self,)

    @property
    def length_limit(self) -> int | None:
        """The longest text that the model takes, if there is a limit."""
        return None

    @property
    def prefix_length(self) -> int | None:
        """How many first tokens the causal stack reads in both directions, if it can."""
        return self.stacks[-1].longest_prefix() if self.causal else None

    @property
    def couples_batch(self) -> bool:
        return any(part.couples_batch for stack in self.stacks for part in stack.feedforward)

    @abstractmethod
    def assemble(self) -> "Model":
        """The modules, before `init` is applied."""

    def initialize(self, model: "Model") -> None:
        stacks = ((path, it) for path, it in model.named_modules() if isinstance(it, Stack))
        depths = {path: stack.options.depth for path, stack in stacks}
        self.init.apply(model, depths, self.parametrization)

    def build(self) -> "Model":
        with seeded("model"):
            model = with_authors_marked(self.assemble) if self.users_parts else self.assemble()
            if initialize := initializer.get():
                initialize(self, model)
            elif not any(weight.is_meta for weight in model.parameters()):
                self.initialize(model)
        return to_int8(model) if self.quantization else model


class Model(nn.Module, Metadata):
    """A plain module that also carries what is needed to use it on raw text or images.

    Every family's call takes more keywords. With `targets` (`IGNORED` where there is none)
    it returns the summed cross-entropy, with `label_smoothing`, and never holds all logits. Any
    `z_loss` adds to its gradient only. With `score=True` as well, it returns each target's loss and
    the predicted class.
    """

    roles: ClassVar[dict[str, str]] = {"stem.*": "embedding", "scaffold.*": "output"}
    head: Readout | None

    def __init__(self, options: Family) -> None:
        nn.Module.__init__(self)
        Metadata.__init__(self)
        onednn.bound_caches()
        self.options = options
        self.changes: dict[str, str] = {}
        """Each weight that loading added, altered or dropped, and how."""
        self.hooks: Hooks = {}
        self.compiler: Compiler | None = None
        self.scaffold: nn.Module | None = None
        """What a task needs beside the model while it trains. It is never saved with it."""
        self.class_weights: Tensor | None = None
        """Each class's weight in the training loss, on the host. It is never saved either."""

    @property
    def predicts(self) -> Predicts:
        """What the head's outputs stand for."""
        if declared := self.options.head.predicts:
            return declared
        if self.head is None:
            return "states"
        return "classes" if overrides(self.head, Readout, "pool") else "token_classes"

    @property
    def reading_length(self) -> int:
        """The longest text that it both takes and was trained to read."""
        return min(filter(None, (self.trained_length, self.options.length_limit)), default=LONGEST)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every cast comes through here. torch's own would drop a tensor's imaginary parts."""

        def cast(tensor: Tensor) -> Tensor:
            if not tensor.is_complex():
                return fn(tensor)
            pairs = fn(torch.view_as_real(tensor.resolve_conj()))
            fits = pairs.dtype in (torch.float32, torch.float64)  # bfloat16 has no complex type
            return torch.view_as_complex(pairs) if fits else tensor.to(pairs.device)

        return super()._apply(cast, recurse)

    def loss(
        self,
        *,
        targets: Tensor,
        label_smoothing: float = 0.0,
        aux_losses: list[AuxLoss] | None = None,
        **inputs: Any,
    ) -> Tensor:
        """The summed cross-entropy of `targets`, without holding all logits at once."""
        # Through `__call__`, where FSDP gathers the weights and forward hooks run.
        return self(
            **inputs, targets=targets, label_smoothing=label_smoothing, aux_losses=aux_losses
        )

    def score(self, *, targets: Tensor, **inputs: Any) -> Scores:
        """Each target's loss and the predicted class."""
        return Scores(*self(**inputs, targets=targets, score=True))

    def points(self) -> Iterator[str]:
        """The values outside the stacks that hooks can be set on."""
        if self.head is not None:
            yield "head.features"

    def blocks(self) -> Iterator[Layer]:
        return (module for module in self.modules() if isinstance(module, Layer))

    def compile_blocks(self, fallback: bool = False) -> None:
        """Makes training run the blocks and the loss compiled. The state dict stays as it is.

        With `fallback`, a failure to compile gives one notice, and training goes on without.
        """
        self.compiler = Compiler("The model's layers", fallback)
        for block in self.blocks():
            block.compile_with(self.compiler)

    def output_table(self) -> Tensor | None:
        """The embedding that a tied head reads."""
        return None

    def features(self, pooled: Tensor) -> Tensor:
        """What the output layer reads."""
        assert self.head is not None
        features = self.head.features(pooled)
        scale = self.options.parametrization.readout_scale(features.shape[-1])
        return features if scale == 1 else features * scale

    def read_out(
        self,
        run_stack: Callable[..., Tensor],
        tokens: Tokens,
        targets: Tensor | None = None,
        label_smoothing: float = 0.0,
        score: bool = False,
        last_only: bool = False,
        z_loss: float = 0.0,
    ) -> Any:
        """Runs the last stack, telling it which tokens are `read`, and then the head."""
        if self.head is None:
            if targets is not None:
                raise TzooError("this model has no head to score targets with. Set `head`.")
            return run_stack()
        scored = on_host(targets) != IGNORED if targets is not None and readable(targets) else None
        pooled = self.head.pool(run_stack(read=self._read(tokens, scored)), tokens)
        if targets is None:
            return self._outputs(pooled[:, -1:] if last_only else pooled)
        if targets.shape != pooled.shape[:-1]:
            raise TzooError(
                f"targets have shape {tuple(targets.shape)}; expected {tuple(pooled.shape[:-1])}."
            )
        rows, wanted, places = pooled.flatten(0, -2), targets.flatten(), None
        if scored is not None and not scored.all():
            places = upload(scored.flatten().nonzero()[:, 0], targets.device)
            rows, wanted = rows.index_select(0, places), wanted[places]
        features = through(self.hooks, "head.features", self.features(rows))
        given, cap = (features, *self.head.weights(self.output_table()), wanted), self.head.cap
        if score:
            losses, predictions = cross_entropy.scores(*given, cap)
            if places is not None:
                losses = losses.new_zeros(targets.numel()).index_copy(0, places, losses)
                predictions = wanted.new_zeros(targets.numel()).index_copy(0, places, predictions)
            return losses.view_as(targets), predictions.view_as(targets).where(
                targets != IGNORED, IGNORED
            )
        if scored is None:  # a traced graph cannot count the rows that have a target
            return cross_entropy.plain_loss(*given, label_smoothing, cap, z_loss)
        compiler = self.compiler if self.training else None
        return cross_entropy.summed_loss(*given, label_smoothing, compiler, cap, z_loss)

    def _outputs(self, pooled: Tensor) -> Tensor:
        assert self.head is not None
        features = through(self.hooks, "head.features", self.features(pooled))
        outputs = self.head.capped(linear(features, *self.head.weights(self.output_table())))
        if self.target_scale is None:
            return outputs
        mean, deviation = self.target_scale
        least = torch.float64 if abs(mean) > _FLOAT32_OFFSET * deviation else torch.float32
        if least == torch.float64 and not has_float64(outputs.device):
            raise TzooError(
                f"targets of {mean:.6g} ± {deviation:.3g} need float64, which Apple's GPU lacks. "
                "Use the CPU, as with train.accelerator=cpu."
            )
        return outputs.to(torch.promote_types(outputs.dtype, least)) * deviation + mean

    def _read(self, tokens: Tokens, scored: Tensor | None) -> Tensor | None:
        """On the CPU, the tokens that the head reads; None if unknown or if some are padding."""
        assert self.head is not None
        if not readable(tokens.position) or (scored is None and not tokens.position.is_cpu):
            return None
        tokens = tokens.host
        by_token = scored is not None and scored.shape[1:] == (tokens.length,)
        read = self.head.reads(tokens, scored if by_token else None)
        if read is None or tokens.layout is not None:
            return read
        real = tokens.real[:, 0]
        return read if len(read) == len(real) and not (read & ~real).any() else None
