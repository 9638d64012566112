"""Properties that say that two ways to compute a model agree."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

from tzoo.analysis.conformance.samples import (
    TOLERANCE,
    Inapplicable,
    Sample,
    Unavailable,
    Violation,
    padded,
    unpadded,
)
from tzoo.analysis.conformance.subjects import Subject, in_training
from tzoo.blocks.positions.base import PositionEncoder
from tzoo.core.errors import TzooError
from tzoo.models import storage
from tzoo.models.base import Model
from tzoo.ops.attention.dispatch import KernelName, intercept
from tzoo.ops.compiling import missing_tool
from tzoo.ops.tokens import Tokens
from tzoo.training.adaptation import recompute_blocks

Results = tuple[Tensor, dict[str, Tensor | None]]

FLOAT32_TOLERANCE = 2e-3
DRAWS = 24  # random weight draws; each parameter must get a gradient in at least one


def kernels(subject: Subject, length: int) -> None:
    """The dense and the tiled kernel equal the float64 reference, in outputs and gradients."""
    model, single = subject.model(length), subject.model(length, torch.float32)
    for sample in subject.variety(length):
        wanted = _by_kernel(sample, model, "reference")
        for name in ("dense", "tiled") if subject.patterns else ():
            got = _by_kernel(sample, model, name)
            _expect_same(sample, got, wanted, f"Kernel '{name}' differs from the reference")
        with torch.no_grad():
            _expect_near(sample, sample.run(single), wanted[0], "float32", FLOAT32_TOLERANCE)


def cuda(subject: Subject, length: int) -> None:
    """On a GPU, each kernel, FlexAttention included, equals the float64 reference."""
    if not torch.cuda.is_available():
        raise Unavailable("PyTorch sees no CUDA device, so FlexAttention did not run.")
    reference = subject.model(length)
    model = subject.model(length, torch.float32).cuda()
    for sample in subject.variety(length):
        wanted = _by_kernel(sample, reference, "reference")
        for name in ("dense", "tiled", "flex"):
            try:
                with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                    got = _by_kernel(sample, model, name)
            except Violation as violation:
                if name == "flex" and isinstance(violation.__cause__, TzooError):
                    continue  # flex refused this model, so `auto` would never choose it
                raise
            claim = f"On CUDA, kernel '{name}' differs from the reference"
            _expect_same(sample, got, wanted, claim, FLOAT32_TOLERANCE)


def gradients(subject: Subject, length: int) -> None:
    """In training, every parameter gets a finite gradient that is not zero."""
    model = subject.model(length).train()
    sample = subject.sample(padded(length), marks_globals=True)
    unused = {name for name, weight in model.named_parameters() if weight.requires_grad}
    for _ in range(DRAWS):
        for name, gradient in sample.differentiate(model)[1].items():
            if gradient is None:
                raise Violation(f"{name} gets no gradient, which also stalls DDP.", sample)
            if gradient.abs().max() > 1e-11:
                unused.discard(name)
        if not unused:
            return
        # Under any one draw, a router may send no token to some expert.
        for weight in (weight for weight in model.parameters() if weight.ndim > 1):
            weight.data *= torch.randn_like(weight).real.sign()
    raise Violation(f"The gradient of {min(unused)} is always zero.", sample)


def checkpointing(subject: Subject, length: int) -> None:
    """Gradients are the same when each layer runs again in the backward pass."""
    for sample in subject.variety(length):
        kept, recomputed = (subject.model(length).train() for _ in range(2))
        recompute_blocks(recomputed)
        results = []
        for model in (recomputed, kept):
            torch.manual_seed(0)
            results.append(sample.differentiate(model))
        claim = "Activation checkpointing changes the result"
        _expect_same(sample, results[0], results[1], claim)


@torch.no_grad()
def saving(subject: Subject, length: int) -> None:
    """A model that is saved and loaded has the same options and outputs."""
    model, sample = subject.model(length, torch.float32), subject.sample(unpadded(length, 2))
    sample.run(model.train())  # moves any running statistics
    with tempfile.TemporaryDirectory() as folder:
        storage.save(model, Path(folder) / "model")
        torch.manual_seed(1)  # so that random state that a block fails to save will differ
        loaded = storage.load(Path(folder) / "model")
        if loaded.options.dump() != model.options.dump():
            raise Violation("The loaded model has other options than the saved one.")
        outputs = [sample.run(each.double().eval()) for each in (loaded, model)]
    sample.expect(outputs[0], outputs[1], "The loaded model differs from the saved one")


def bf16(subject: Subject, length: int) -> None:
    """In bfloat16, mixed or true, outputs stay close and finite, and positions stay distinct."""
    sample = subject.sample(padded(length))
    single, half = (subject.model(length, dtype) for dtype in (torch.float32, torch.bfloat16))
    with torch.no_grad():
        wanted = sample.run(single)
    _expect_near(sample, sample.differentiate(half)[0], wanted, "bfloat16", 0.15)
    single.forward = torch.autocast("cpu", torch.bfloat16)(single.forward)  # type: ignore[method-assign]
    _expect_near(sample, sample.differentiate(single)[0], wanted, "bfloat16 autocast", 0.15)
    encoders = [
        [m for m in model.modules() if isinstance(m, PositionEncoder)] for model in (half, single)
    ]
    for narrow, wide in zip(*encoders, strict=True):
        _expect_same_positions(narrow, wide)


def compilation(subject: Subject, length: int) -> None:
    """Compiled blocks give the same outputs and gradients in training."""
    if missing := missing_tool(torch.device("cpu")):
        raise Unavailable(f"torch.compile cannot run here: {missing}.")
    if subject.shrunk:
        raise Inapplicable
    # A user's module may be compiled only where rows have no padding, as a plain one is.
    built_in = all(part.entry().built_in for part in subject.options.parts())
    for layout in [padded(length)] if built_in else [padded(length), unpadded(length, 2)]:
        model, sample = in_training(subject.model(length, torch.float32)), subject.sample(layout)
        torch.manual_seed(0)
        wanted = sample.differentiate(model)
        model.compile_blocks()
        # Past its recompile limit torch would run the blocks eagerly, and the check would pass.
        with (
            torch._dynamo.config.patch(fail_on_recompile_limit_hit=True),
            torch._inductor.config.patch(fallback_random=True),
        ):
            torch.manual_seed(0)
            got = sample.differentiate(model)
        claim = "Compiled blocks differ from plain ones"
        _expect_same(sample, got, wanted, claim, FLOAT32_TOLERANCE)


def _by_kernel(sample: Sample, model: Model, name: KernelName) -> Results:
    with intercept(lambda call, proceed: proceed(call._replace(kernel=name))):
        return sample.differentiate(model)


def _expect_same(
    sample: Sample, got: Results, wanted: Results, claim: str, tolerance: float = TOLERANCE
) -> None:
    sample.expect(got[0], wanted[0], claim, tolerance=tolerance)
    for name, gradient in wanted[1].items():
        ours, theirs = (torch.zeros(()) if x is None else x.cpu() for x in (got[1][name], gradient))
        if (error := (ours - theirs).abs().max()) > tolerance * theirs.abs().max().clamp(min=1):
            raise Violation(f"{claim}: by {error:.2g} in the gradient of {name}.", sample)


def _expect_near(sample: Sample, got: Tensor, wanted: Tensor, kind: str, limit: float) -> None:
    """Checks the median error, since rounding may send a few tokens to another bucket or expert."""
    errors = (got - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-3)
    if not (error := errors[sample.real(got)].median()) <= limit:
        raise Violation(f"In {kind}, a typical output is off by {error:.1%}.", sample)


@torch.no_grad()
def _expect_same_positions(narrow: PositionEncoder, wide: PositionEncoder) -> None:
    """Checks offsets, angles and bias at far positions, where bfloat16 confuses neighbours."""
    if wide.scheme.needs_grid:
        return
    last = wide.max_length if wide.scheme.bounded else 4096
    tokens = Tokens.run(min(last, 64), torch.device("cpu"), max(last - 64, 0))

    def hooks(encoder: PositionEncoder) -> dict[str, Tensor]:
        scheme, head = encoder.scheme, torch.arange(encoder.heads).view(1, -1, 1, 1)
        pairs = tokens.as_queries(), tokens.as_keys()
        angles = scheme.angles(tokens, encoder)
        found = {
            "offsets": scheme.offsets(tokens, encoder),
            "angles": None if angles is None else angles.float().sin(),
            "bias": scheme.bias(*pairs, head, encoder) if scheme.biases_scores else None,
        }
        return {name: values for name, values in found.items() if values is not None}

    with torch.autocast("cpu", torch.bfloat16):
        mixed = hooks(wide)
    for got in (hooks(narrow), mixed):
        for name, wanted in hooks(wide).items():
            if (wanted - got[name]).abs().max() > 0.05 * wanted.abs().max():
                raise Violation(
                    f"In bfloat16, `{name}` is wrong near position {last}. Compute it in float32, "
                    "and not from a buffer, which is rounded with the model."
                )
