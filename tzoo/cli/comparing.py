"""Commands on several variants: compare, report, bench."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tzoo.cli.output import AsJson, Overrides, print_json, print_table
from tzoo.core.documents import parse_overrides
from tzoo.core.errors import TzooError

if TYPE_CHECKING:
    from tzoo.analysis.cost.bench import Bench
    from tzoo.comparison.report.comparison import Comparison
    from tzoo.comparison.runner import Preview

app = typer.Typer()

_PHASES = {"step": "Training step", "prefill": "Prefill", "decode": "Decoding one token"}


@app.command()
def compare(
    experiment: Annotated[
        str,
        typer.Argument(metavar="EXPERIMENT", help="An experiment file or a shipped one's name."),
    ],
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The comparison folder. [default: runs/NAME]")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Trials at once. [default: as many as fit]")
    ] = None,
    launcher: Annotated[
        str, typer.Option(metavar="local|slurm", help="Where trials run.")
    ] = "local",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the trials with an estimated time.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train all variants, or resume, and write the report. Exits with 1 if a trial fails."""
    from tzoo.comparison import runner

    folder, changes = out or Path("runs", Path(experiment).stem), parse_overrides(overrides or [])
    if dry_run:
        found = runner.preview(experiment, folder, changes, jobs=jobs, launcher=launcher)
        return print_json(asdict(found)) if as_json else _print_preview(found)
    comparison = runner.compare(experiment, folder, changes, jobs=jobs, launcher=launcher)
    _print_comparison(comparison, as_json)
    raise typer.Exit(1 if comparison.failures else 0)


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A comparison folder.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...", help="Another baseline, metric, margin, confidence or title."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a comparison's report again, without training."""
    from tzoo.comparison import runner

    _print_comparison(runner.report(folder, parse_overrides(overrides or [])), as_json)


@app.command()
def bench(
    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL_OR_EXPERIMENT",
            help="An experiment, run, family, preset or trained model.",
        ),
    ],
    overrides: Overrides = None,
    lengths: Annotated[
        str, typer.Option(metavar="N,N,...", help="Tokens in a row, or patches in an image.")
    ] = "256,512,1024,2048,4096",
    batch_size: Annotated[int, typer.Option(metavar="N", help="Rows in a batch.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Measure time and peak memory against length."""
    words = lengths.replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise TzooError(f"--lengths: expected whole numbers, as in 256,1024 (got '{lengths}').")
    # torch reads this as it loads. Its profiler would warn of each older tensor that is freed.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    from tzoo.analysis.cost import bench
    from tzoo.comparison.models import models_of

    models = models_of(source, parse_overrides(overrides or []))
    found = bench.bench(models, [int(word) for word in words], batch_size)
    return print_json(asdict(found)) if as_json else _print_bench(found)


def _print_comparison(comparison: "Comparison", as_json: bool) -> None:
    from tzoo.comparison.report import findings, tables
    from tzoo.comparison.report.formats import listed, one_line

    if as_json:
        return print(comparison.paths["json"].read_text(encoding="utf-8"), end="")
    results = comparison.results
    # Quality and cost apart, and each interval under its figure, so that they fit a terminal.
    halves = tables.quality_table(results), tables.cost_table(results)
    for table in [*halves, *tables.further_tables(results)]:
        rows = [
            ["\n".join(filter(None, map(one_line, (it.text, it.interval, it.note)))) for it in row]
            for row in table.rows
        ]
        print_table([name.replace(" ", "\n", 1) for name in table.header], rows, table.title)
    words = [comparison.conclusion, findings.method(results), *comparison.cautions]
    print(*map(one_line, words), sep="\n")
    conditions = (it for rung in results.by_scale.values() for it in findings.conditions(rung))
    if unequal := dict.fromkeys(it.what for it in conditions if not it.equal):
        print(f"Not equal: {listed(unequal)}.")
    return print(f"The report is {comparison.paths['html']}")


def _print_preview(found: "Preview") -> None:
    from tzoo.comparison.report.formats import duration

    rows = [
        (run["name"], "done" if run["done"] else duration(run["seconds"])) for run in found.runs
    ]
    print_table(["trial", "estimated time"], rows)
    due = sum(not run["done"] for run in found.runs)
    print(
        f"All trials are valid. {due} of {len(rows)} are still to run: about "
        f"{duration(found.seconds)} on this machine, {found.at_once} at a time."
    )


def _print_bench(found: "Bench") -> None:
    from tzoo.comparison.report.formats import MISSING, size

    lengths = sorted({each.length for each in found.measurements})
    for phase, title in _PHASES.items():
        cells: dict[str, dict[int, str]] = {}
        for it in (it for it in found.measurements if it.phase == phase):
            took = f"{it.seconds:.3g} s" if it.seconds > 0.999 else f"{1e3 * it.seconds:.3g} ms"
            cells.setdefault(it.name, {})[it.length] = f"{took}\n{size(it.peak_memory_bytes)}"
        rows = [[name, *(row.get(n, MISSING) for n in lengths)] for name, row in cells.items()]
        if rows:
            print_table(["length", *(f"{n:,}" for n in lengths)], rows, title)
    for name, against in dict.fromkeys((it.name, it.against) for it in found.crossovers):
        points = [
            f"{it.phase} {f'from {it.length:,}' if it.length else 'at no measured length'}"
            for it in found.crossovers
            if it.name == name
        ]
        print(f"{name} is faster than {against}: {', '.join(points)}.")
    setting = found.setting
    print(
        *found.skipped,
        f"Batch of {setting['batch_size']} on {setting['device']}, threads: {setting['threads']}. "
        f"Steps are {setting['step_precision']}, the rest float32.",
        sep="\n",
    )
