"""The command that applies a trained head to new inputs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from tzoo import api
from tzoo.cli.output import AsJson, print_json
from tzoo.cli.running import ModelName
from tzoo.core.errors import TzooError

app = typer.Typer()


@app.command()
def predict(
    model: ModelName,
    inputs: Annotated[
        list[str] | None, typer.Argument(metavar="[INPUT]...", help="Texts, or paths of images.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", metavar="FILE", help="Read one input a line from it.")
    ] = None,
    pairs: Annotated[
        bool, typer.Option("--pairs", help="Take inputs two at a time, and lines split at a tab.")
    ] = False,
    top_k: Annotated[int, typer.Option(min=1, help="How many labels or tokens to give.")] = 5,
    batch_size: Annotated[int, typer.Option(min=1, help="Inputs computed at once.")] = 32,
    label: Annotated[
        list[str] | None, typer.Option(help="For a dual encoder: one label to choose. Repeat it.")
    ] = None,
    template: Annotated[
        list[str] | None,
        typer.Option(
            help="A wording for the labels; several are averaged. [default: a photo of a {}]"
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Label texts or images, tag words, or fill each [MASK]."""
    given = _paired(inputs or []) if pairs else list(inputs or [])
    if file:
        given += _lines(file, pairs)
    if not given:
        raise TzooError("there is nothing to predict. Give texts, image paths or --file FILE.")
    results = api.predict(model, given, top_k, batch_size, label, template)
    if as_json:
        print_json(results)
        return
    for result in results:
        shown = " | ".join(result["input"]) if pairs else result["input"]
        print(shown + (" (truncated)" if result.get("truncated") else ""))
        print(*(f"  {line}" for line in _answers(result)), sep="\n")


def _paired(texts: list[str]) -> list[Any]:
    if len(texts) % 2:
        raise TzooError(f"--pairs takes texts two at a time, and got {len(texts)}. Quote each.")
    return list(zip(texts[::2], texts[1::2], strict=True))


def _lines(file: Path, pairs: bool) -> list[Any]:
    """Blank lines are inputs too, so that results stay aligned with the file."""
    from tzoo.data.files import read_lines

    lines = list(read_lines(file))
    for number, line in enumerate(lines, 1):
        if pairs and line.count("\t") != 1:
            raise TzooError(f"{file}:{number}: --pairs needs two texts with one tab between them.")
    return [tuple(line.split("\t")) for line in lines] if pairs else lines


def _answers(result: Mapping[str, Any]) -> list[str]:
    if "value" in result:
        return [f"{result['value']:.6g}"]
    if "words" in result:
        return [" ".join(f"{word['word']}/{word['label'] or '?'}" for word in result["words"])]
    if "masks" in result:
        ranked = [[f"{c['token']!r} {c['probability']:.1%}" for c in m] for m in result["masks"]]
        return [result["filled"], *map(", ".join, ranked)]
    return [f"{share:6.1%}  {name}" for name, share in result["probabilities"].items()]
