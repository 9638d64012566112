"""Commands that help to get blocks and configs right: check, schema."""

from itertools import groupby
from typing import Annotated

import typer

from tzoo.cli.output import AsJson, print_json
from tzoo.core.documents import parse_overrides
from tzoo.core.errors import TzooError

app = typer.Typer()


@app.command()
def check(
    name: Annotated[
        str | None, typer.Argument(help="A block, KIND/NAME or a kind. [default: every block]")
    ] = None,
    options: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="The block's options, as in window=8."),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="PROPERTY", help="Check only this; may be repeated.")
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="PROPERTY", help="Leave this out; compile is the slow one."),
    ] = None,
    length: Annotated[
        int | None, typer.Option(help="The longest input. [default: where patterns are sparse]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check blocks, yours too, for leaks and against the reference. Exits with 1 on a failure."""
    given = parse_overrides(options or [])
    from tzoo.analysis.conformance import Report, cases

    chosen = cases(name, options=given, only=only or (), skip=skip or (), length=length)
    if not chosen:
        raise TzooError(f"there is no {name} to check. Add yours with --registry FILE.")
    width, report = max(len(case.block) for case in chosen), Report([])
    for block, group in groupby(chosen, lambda case: case.block):
        own = Report([case.run() for case in group])
        report.outcomes.extend(own.outcomes)
        if not as_json:
            labels = {"failed": "FAILED", "passed": "passed", "skipped": "not checked"}
            lists = (
                f"{label}: {' '.join(outcome.property for outcome in own.having(status))}"
                for status, label in labels.items()
                if own.having(status)
            )
            print(f"{block:{width}}  {'; '.join(lists) or 'nothing applies'}", flush=True)
    if as_json:
        print_json(report.to_json())
    else:
        print(f"\n{report}")
    raise typer.Exit(0 if report.passed else 1)


@app.command()
def schema() -> None:
    """Print the JSON Schema of run files, for an editor to complete and check them."""
    from tzoo.analysis.reference.schema import run_schema

    print_json(run_schema())
