"""The command that looks inside a model."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tzoo import api
from tzoo.cli.output import AsJson, Overrides, print_json, print_table
from tzoo.cli.running import ModelName
from tzoo.core.documents import parse_overrides

if TYPE_CHECKING:
    from tzoo.analysis.inspection.ablation import Ablation

app = typer.Typer()

_LISTED_HEADS = 10


@app.command()
def inspect(
    model: ModelName,
    given: Annotated[str, typer.Argument(metavar="INPUT", help="A text, or the path of an image.")],
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path(
        "attention.html"
    ),
    pair: Annotated[str | None, typer.Option(metavar="TEXT", help="A second text.")] = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="For seq2seq, the output. [default: what it writes]"),
    ] = None,
    ablate: Annotated[
        bool, typer.Option("--ablate", help="Score the model without each head, as tzoo eval does.")
    ] = False,
    metric: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="For --ablate. [default: the task's main one]"),
    ] = None,
    examples: Annotated[
        int | None, typer.Option(min=1, help="The most that --ablate scores. [default: 256]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a page of a model's attention maps for one input."""
    from tzoo.analysis.inspection.result import PAGE

    PAGE.check(out.expanduser())  # before the work, which ablation makes long
    changes, whole = parse_overrides(overrides or []), given if pair is None else (given, pair)
    found = api.inspect(model, whole, target, ablate, metric, examples, changes)
    page = found.save(out)
    if as_json:
        summary = found.ablation and asdict(found.ablation)
        print_json({"page": str(page), "heads": found.heads, "ablation": summary})
        return
    if found.ablation:
        _print_most_missed(found.ablation)
    print(f"The page is {page}")


def _print_most_missed(ablation: "Ablation") -> None:
    heads = [(layer, *each) for layer, it in ablation.changes.items() for each in enumerate(it)]
    heads.sort(key=lambda head: head[2], reverse=not ablation.higher_is_better)
    print(
        f"{ablation.split}/{ablation.metric} is {ablation.whole:.4g} on {ablation.examples:,} "
        "examples. These heads are missed most:"
    )
    rows = [(layer, head, f"{change:+.4g}") for layer, head, change in heads[:_LISTED_HEADS]]
    print_table(["layer", "head", f"change in {ablation.metric}"], rows)
