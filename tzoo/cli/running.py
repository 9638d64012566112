"""Commands on one run or model: train, eval, describe."""

import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tzoo.cli.output import AsJson, Overrides, print_json, print_table
from tzoo.core.documents import parse_overrides
from tzoo.core.errors import TzooError
from tzoo.core.outputs import COMPARISON, RUN

if TYPE_CHECKING:
    from tzoo.training.assessment import Assessment
    from tzoo.training.error_analysis.classes import ClassScores
    from tzoo.training.evaluation import Metrics

app = typer.Typer()

_MOST_CLASSES = 30

RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run file or a shipped run's name.")]
ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run folder, a model folder or hf:NAME.")
]


@app.command()
def train(
    run: RunName,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. [default: runs/NAME]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a model, or resume its run folder."""
    from tzoo.training.config import read_run

    folder = (out or Path("runs", Path(run).stem)).expanduser()
    checked = read_run(run, parse_overrides(overrides or []), folder)  # before the slower imports
    from tzoo.analysis.preflight import check_parts
    from tzoo.training import runner

    result = runner.train(checked, folder, progress=not as_json, check=check_parts)
    if as_json:
        print_json({"folder": str(result.folder), "metrics": result.metrics} | _context(result))
    else:
        _print_scores(result.metrics, result)
        print(f"The model and its results are in {result.folder}")


@app.command("eval")
def evaluate(
    model: ModelName,
    overrides: Overrides = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Where each example's prediction and the page of errors go. "
            "[default: eval in a run's folder, or else evals/NAME]",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score a trained model, on its own data, on other data or on benchmarks."""
    changes = parse_overrides(overrides or [])
    from tzoo.training import evaluation, ranks
    from tzoo.training.error_analysis import files

    if out:
        files.check_folder(out.expanduser())
    metrics, written, fault = evaluation.evaluate(model, changes), [], None
    try:
        if (out or metrics.analyses) and not ranks.rank():
            written = metrics.save(out or _usual_folder(model))
    except TzooError as error:
        fault = error  # the scores are worth showing all the same
    if as_json:
        classes = files.table("classes", metrics.analyses)
        more = (
            {"classes": classes, "files": [*map(str, written)]} if metrics.analyses or out else {}
        )
        print_json(metrics | _context(metrics) | more)
    else:
        for split, analysis in metrics.analyses.items():
            _print_classes(split, analysis.classes)
        _print_scores(metrics, metrics)
        if written:
            print(f"Wrote {', '.join(file.name for file in written)} to {written[0].parent}")
    if fault and out:
        raise fault
    if fault:
        print(f"The predictions are not saved; name a folder with --out. {fault}", file=sys.stderr)


def _usual_folder(model: str) -> Path:
    path = Path(model.removeprefix("hf:")).expanduser()
    is_trial = any(map(COMPARISON.is_at, path.resolve().parents))
    return path / "eval" if RUN.is_at(path) and not is_trial else Path("evals", path.resolve().name)


def _print_classes(split: str, classes: "list[ClassScores]") -> None:
    from tzoo.training.error_analysis.classes import weakest_first

    title = f"{split}, by class"
    if len(classes) > _MOST_CLASSES:
        title = f"{split}, the weakest of {len(classes):,} classes"
        classes = weakest_first(classes)[:_MOST_CLASSES]
    rows = [
        (
            it.label,
            *(f"{share:.3f}" for share in (it.precision, it.recall, it.f1)),
            f"{it.support:,}",
        )
        for it in classes
    ]
    if rows:
        print_table(["label", "precision", "recall", "f1", "support"], rows, title)


def _context(found: "Assessment | Metrics") -> dict[str, Any]:
    notices = [asdict(notice) for notice in found.notices]
    return {"intervals": found.intervals, "baselines": found.baselines, "notices": notices}


def _print_scores(metrics: Mapping[str, float], found: "Assessment | Metrics") -> None:
    rows = [
        (
            name,
            _figure(name, value),
            " to ".join(_figure(name, bound) for bound in found.intervals.get(name, ())),
            _figure(name, found.baselines[name]) if name in found.baselines else "",
        )
        for name, value in metrics.items()
    ]
    print_table(["metric", "value", "95% interval", "trivial baseline"], rows)
    for notice in found.notices:
        print(f"Notice: {notice}")


@app.command()
def describe(
    source: Annotated[
        str, typer.Argument(metavar="RUN", help="A run, or a preset, family or trained model.")
    ],
    overrides: Overrides = None,
    length: Annotated[
        int | None, typer.Option(min=1, help="Tokens to give a model that comes without data.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the resolved config, the layers, and the cost, without training."""
    from tzoo.training.any_config import read_config

    config = read_config(source, parse_overrides(overrides or []))
    from tzoo.analysis.cost import describe
    from tzoo.analysis.reference.entries import inline

    found = describe.describe(config, length)
    if as_json:
        print_json(asdict(found))
        return
    for section, options in found.config.items():
        if isinstance(options, dict):
            print(f"{section}:", *(f"{k}: {inline(v)}" for k, v in options.items()), sep="\n  ")
        else:
            print(f"{section}: {options}")
    print("\nFor", " and ".join(f"{name} {_shape(shape)}" for name, shape in found.inputs.items()))
    rows = [
        (branch, layer.type, _shape(layer.shape or []), f"{layer.parameters:,}")
        for branch, layer in found.layers.lines()
    ]
    print_table(["layer", "type", "output", "parameters"], rows)
    for key, size in found.assumed.items():
        print(f"Without data, {key}={size} is assumed.")
    print("FLOPs are those of training, and bytes are for float32.")
    if found.uncounted:
        print(f"They leave out {', '.join(found.uncounted)}, whose FLOPs are not known.")
    print_table(["figure", "value"], [(key, _figure(key, x)) for key, x in found.figures.items()])


def _shape(sizes: list[int]) -> str:
    return " x ".join(map(str, sizes))


def _figure(name: str, value: float) -> str:
    from rich.filesize import decimal

    if "_bytes" in name:
        return decimal(int(value))
    if "flops" in name:
        return f"{value:.3g}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.5g}"
