"""The public functions. Each imports what it needs when it is called."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tzoo.core.errors import TzooError, reporting_os_errors
from tzoo.core.process import preserved

if TYPE_CHECKING:
    import torch
    from numpy.typing import ArrayLike

    from tzoo.analysis.conformance import Report
    from tzoo.analysis.inspection.result import Inspection
    from tzoo.comparison.report.comparison import Comparison
    from tzoo.comparison.scaling_law import ScalingLaw
    from tzoo.models.base import Model
    from tzoo.tasks.predicted_files import PredictedFile
    from tzoo.training.config import Run
    from tzoo.training.evaluation import Metrics
    from tzoo.training.finishing import Result

Config = str | Path | Mapping[str, Any]
"""A YAML file, a shipped file's bare name, or the mapping that such a file would hold."""

Overrides = Mapping[str, Any] | None
"""Changes to a config by dotted key, as in `{"train.steps": 100}`."""


@reporting_os_errors()
def build(source: Config, /, **options: Any) -> "Model":
    """A new model from a family, a preset, a mapping of options or a YAML file.

    A run gives its model as training would start it, with the sizes and tokenizer of its data.
    """
    from tzoo.models.base import Family
    from tzoo.training.any_config import read_config

    config = read_config(source, {"model": options} if options else {})
    if isinstance(config, Family):
        return config.build()
    from tzoo.training.config import Pretrained
    from tzoo.training.setup import prepare

    if isinstance(config, Pretrained):
        return load(config.source, **config.changes).train()
    return prepare(config).build_model()


@reporting_os_errors()
def load(
    source: str | Path, /, dtype: "torch.dtype | str | None" = None, **options: Any
) -> "Model":
    """A trained model in eval mode, from `hf:NAME`, `hf:FOLDER`, a model or a run folder.

    Takes the options of `build`, so `attention=...` swaps a block and keeps the weights.
    """
    from tzoo.hub import sources

    return sources.load(source, dtype=dtype, **options)


@reporting_os_errors()
def save(model: "Model", folder: str | Path) -> None:
    """Writes the model's options, weights, tokenizer or preprocessing and labels to `folder`."""
    from tzoo.models import storage

    storage.save(_plain(model), Path(folder))


def quantize(model: "Model") -> "Model":
    """A copy with int8 weights, which saves, loads, evaluates and generates like any model."""
    from tzoo.deploy import quantize

    return quantize.quantize(_plain(model))


@preserved()
@reporting_os_errors()
def export(
    model: "Model",
    path: str | Path,
    format: str | None = None,
    *,
    cache: bool = False,
    int8: bool = False,
    inputs: Sequence[str] = (),
) -> Path:
    """Writes ONNX if `path` ends in `.onnx`, and else a folder that `transformers` loads.

    ONNX can have a key-value `cache`, `int8` weights and further `inputs` of the model's call.
    """
    from tzoo.deploy import formats

    return formats.export(_plain(model), Path(path), format, cache, int8, inputs).files[0]


def generate(
    model: "Model",
    input_ids: "torch.Tensor",
    attention_mask: "torch.Tensor | None" = None,
    **options: Any,
) -> "torch.Tensor":
    """Token ids, with the options and the layout of `transformers`' `generate`."""
    from tzoo.decoding import generate

    return generate.generate(_plain(model), input_ids, attention_mask, **options)


@reporting_os_errors()
def predict(
    model: "Model | str | Path",
    inputs: Any,
    top_k: int = 5,
    batch_size: int = 32,
    labels: Sequence[str] | None = None,
    templates: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    prefix: str | None = None,
) -> list[dict[str, Any]]:
    """Predicts for each text, pair of texts, list of words, image or table row.

    A dual encoder chooses among `labels`, each put into the `{}` of the `templates`.
    A table is read as in training, unless `columns` or `prefix` say otherwise.
    A model that is named by its source is loaded onto a GPU if there is one.
    """
    from tzoo.ops.hardware import default_device
    from tzoo.tasks import prediction

    if isinstance(model, str | Path):
        model = load(model).to(default_device())
    return prediction.predict(
        _plain(model), inputs, top_k, batch_size, labels, templates, columns, prefix
    )


@reporting_os_errors()
def predict_file(
    model: "Model | str | Path",
    source: Any,
    out: str | Path,
    batch_size: int = 32,
    labels: Sequence[str] | None = None,
    templates: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    prefix: str | None = None,
) -> "PredictedFile":
    """Writes the rows of a table, or the images of a folder, to `out` with their predictions.

    It holds only a few batches at a time. The other arguments are those of `predict`.
    """
    from tzoo.ops.hardware import default_device
    from tzoo.tasks import input_files, predicted_files
    from tzoo.training.assessment import announce

    predicted_files.check_out(out := Path(out).expanduser())
    model = load(model).to(default_device()) if isinstance(model, str | Path) else _plain(model)
    names = [columns] if isinstance(columns, str) else columns
    rows = input_files.rows_of(model, source, names, prefix, seen_from=out.parent)
    written = predicted_files.predict_file(model, rows, out, batch_size, labels, templates)
    announce(written.notices)
    return written


def record(model: "Model", *names: str) -> "AbstractContextManager[dict[str, torch.Tensor]]":
    """Yields a dict that each call of the model fills with its inner values, gradients and all.

    A name such as `hidden` or `stack.3.attention.weights` picks values; with none, all are kept.
    """
    from tzoo.models import recording

    return recording.record(model, *names)


def intervene(
    model: "Model", hooks: "Mapping[str, Callable[[torch.Tensor], torch.Tensor]]"
) -> AbstractContextManager[None]:
    """Inside this context, each named activation is replaced by what its hook returns."""
    from tzoo.models import recording

    return recording.intervene(model, hooks)


def ablate(
    model: "Model", heads: Mapping[str, int | Iterable[int]]
) -> AbstractContextManager[None]:
    """Inside this context, the given heads output zero: `{"stack.3.attention": [0, 5]}`."""
    from tzoo.models import recording

    return recording.ablate(model, heads)


@preserved()
@reporting_os_errors()
def inspect(
    model: "Model | str | Path",
    given: Any,
    target: str | None = None,
    ablate: bool = False,
    metric: str | None = None,
    examples: int | None = None,
    overrides: Overrides = None,
) -> "Inspection":
    """The attention maps for one text, pair of texts or image. Its `save` writes the page.

    `ablate` scores the model without each head in turn, on the data that `evaluate` would use.
    """
    from tzoo.analysis.inspection import result

    source = model if isinstance(model, str | Path) else _plain(model)
    return result.inspect(source, given, target, ablate, metric, examples, overrides)


@preserved()
@reporting_os_errors()
def train(
    run: "Config | Run",
    out: str | Path,
    overrides: Overrides = None,
    progress: bool = True,
    loggers: Sequence[Any] = (),
    callbacks: Sequence[Any] = (),
) -> "Result":
    """Trains `run` in the folder `out`, or resumes it there.

    `loggers` and `callbacks` are Lightning's, added to those that the run names.
    """
    from tzoo.training.config import read_run

    out = Path(out).expanduser()
    checked = read_run(run, overrides, out)  # before the slower imports, so faults show at once
    from tzoo.analysis.preflight import check_parts
    from tzoo.ops.hardware import collect_garbage
    from tzoo.training import assessment, runner

    try:
        result = runner.train(checked, out, progress, loggers, callbacks, check_parts)
    finally:
        collect_garbage()  # Lightning's trainer is a cycle that holds the optimizer and open files
    assessment.announce(result.notices)
    return result


@preserved()
@reporting_os_errors()
def evaluate(source: str | Path, overrides: Overrides = None) -> "Metrics":
    """A trained model's metrics, on the data of its run or on what `overrides` names.

    The dict also has `intervals`, the trivial `baselines`, and `notices`. Where the model answers
    each example it has `predictions`, `classes` and `confusion`, which `save` writes with a page.
    """
    from tzoo.training import assessment, evaluation

    metrics = evaluation.evaluate(source, overrides or {})
    assessment.announce(metrics.notices)
    return metrics


@preserved()
@reporting_os_errors()
def build_lightning(run: "Config | Run", overrides: Overrides = None) -> Any:
    """The LightningModule and LightningDataModule of `run`, for a `lightning.Trainer` of yours."""
    from tzoo.training.config import read_run

    checked = read_run(run, overrides)
    from tzoo.analysis.preflight import check_parts
    from tzoo.training import assessment, lightning

    module, data = lightning.build_lightning(checked)
    assessment.announce(check_parts(module.model.options))
    return module, data


@preserved()
@reporting_os_errors()
def compare(
    experiment: Config, out: str | Path, overrides: Overrides = None, **options: Any
) -> "Comparison":
    """Trains each variant of `experiment` under each seed, and writes the report to `out`."""
    from tzoo.comparison import runner

    return runner.compare(experiment, out, overrides=overrides, **options)


@preserved()
@reporting_os_errors()
def report(folder: str | Path, overrides: Overrides = None, write: bool = True) -> "Comparison":
    """A stored comparison, judged anew by `overrides`. With `write`, its report is rewritten."""
    from tzoo.comparison import runner

    return runner.report(folder, overrides, write=write)


def scaling_law(
    parameters: "ArrayLike", tokens: "ArrayLike", losses: "ArrayLike", confidence: float = 0.95
) -> "ScalingLaw":
    """Fits `E + A / parameters**alpha + B / tokens**beta` to the losses of finished runs."""
    from tzoo.comparison.scaling_law import scaling_law

    return scaling_law(parameters, tokens, losses, confidence)


@preserved()
@reporting_os_errors()
def check(name: str | None = None, **options: Any) -> "Report":
    """Checks one registered block, or all, against the reference and for leaks."""
    from tzoo.analysis import conformance

    return conformance.check(name, **options)


def _plain(model: Any) -> "Model":
    """The model, outside of torch.compile's wrapper, which would trace every new length."""
    from tzoo.models.base import Model

    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, Model):
        raise TzooError(
            f"expected a model of tzoo's, not a {type(model).__name__}. Get one from tzoo.load."
        )
    return model
