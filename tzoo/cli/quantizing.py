"""The command that makes a model small."""

from pathlib import Path
from typing import Annotated

import typer

from tzoo import api
from tzoo.cli.output import AsJson, print_json
from tzoo.cli.running import ModelName

app = typer.Typer()


@app.command()
def quantize(
    model: ModelName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The model folder to write.")],
    as_json: AsJson = False,
) -> None:
    """Write an int8 copy of a model, about a quarter of its size."""
    from rich.filesize import decimal

    from tzoo.deploy.quantize import INT8_MODEL

    INT8_MODEL.check(out.expanduser())
    full = api.load(model)
    small = api.quantize(full)
    api.save(small, out)
    before, after = (sum(it.nbytes for it in each.state_dict().values()) for each in (full, small))
    if as_json:
        print_json({"folder": str(out), "float32_bytes": before, "int8_bytes": after})
    else:
        print(
            f"The model is in {out}: {decimal(after)} of weights, "
            f"{before / after:.1f} times less than {decimal(before)} in float32."
        )
