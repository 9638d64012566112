"""The command that applies a trained head to new inputs."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tzoo import api
from tzoo.cli.output import AsJson, print_json
from tzoo.cli.running import ModelName
from tzoo.core.errors import TzooError

if TYPE_CHECKING:
    from tzoo.models.base import Model
    from tzoo.tasks.predicted_files import PredictedFile

app = typer.Typer()

Columns = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="The table's column to read, by name or number. Repeat it for a pair. "
        "[default: as in training, or else text or image]",
    ),
]
Prefix = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="What comes before each row of the table, as in a mix."),
]


@app.command()
def predict(
    model: ModelName,
    inputs: Annotated[
        list[str] | None, typer.Argument(metavar="[INPUT]...", help="Texts, or paths of images.")
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "--file",
            metavar="FILE",
            help="A table, a file with one input a line, or a folder of images.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="TABLE",
            help="Writes the same rows with their predictions, as CSV, TSV, JSON or Parquet.",
        ),
    ] = None,
    column: Columns = None,
    prefix: Prefix = None,
    pairs: Annotated[
        bool, typer.Option("--pairs", help="Take inputs two at a time, and lines split at a tab.")
    ] = False,
    top_k: Annotated[
        int | None, typer.Option(min=1, help="How many labels or tokens to give. [default: 5]")
    ] = None,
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
    embed: Annotated[
        bool,
        typer.Option("--embed", help="Drops the model's head, to give a vector for each text."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Label texts or images, tag words, answer questions, embed texts, or fill each [MASK]."""
    given = _paired(inputs or []) if pairs else list(inputs or [])
    refuse_file_names(inputs or [])
    if not (given or file):
        raise TzooError("there is nothing to predict. Give texts, image paths or --file FILE.")
    if out and given and file:
        raise TzooError("--out: writes the rows of one source. Give inputs or --file, not both.")
    if out and top_k:
        raise TzooError("--top-k: a table gets each row's answer alone. Remove it, or use --json.")
    from tzoo.tasks import predicted_files
    from tzoo.tasks.input_files import rows_of

    if out:
        predicted_files.check_out(out := out.expanduser())
    source = placed(api.load(model, head="none") if embed else api.load(model), None)
    if source.predicts == "spans" and not pairs and len(given) == 2:
        given = _paired(given)
    reads_table(source, file, column, prefix)
    rows = rows_of(source, file or given, column, prefix, pairs, out and out.parent)
    if out:
        written = predicted_files.predict_file(source, rows, out, batch_size, label, template)
        _print_written(written, as_json)
        return
    if not (given := [*given, *(rows.inputs() if file else ())]):
        raise TzooError(f"{file}: holds nothing to predict. Check it.")
    results = api.predict(source, given, top_k or 5, batch_size, label, template)
    if as_json:
        # An image that is embedded in a table has no file name to show.
        print_json([it | {"input": _shown(it["input"])} if _is_image(it) else it for it in results])
        return
    for result in results:
        notes = ["truncated"] * bool(result.get("truncated"))
        notes += (
            [f"unknown to the model: {' '.join(result['unknown'])}"] if "unknown" in result else []
        )
        print(_shown(result["input"]) + "".join(f" ({note})" for note in notes))
        print(*(f"  {line}" for line in _answers(result)), sep="\n")


def _print_written(written: "PredictedFile", as_json: bool) -> None:
    if as_json:
        notices = [asdict(notice) for notice in written.notices]
        print_json(written._asdict() | {"path": str(written.path), "notices": notices})
        return
    for notice in written.notices:
        print(f"Notice: {notice}")
    print(f"Wrote {written.rows:,} rows to {written.path}, with {', '.join(written.columns)}.")


def refuse_file_names(texts: list[str]) -> None:
    from tzoo.tasks.input_files import names_a_file

    for text in filter(names_a_file, texts):
        raise TzooError(f"{text}: is a file, and would be taken as a text. Write --file {text}.")


def reads_table(
    model: "Model", file: Path | None, columns: list[str] | None, prefix: str | None
) -> bool:
    """Whether `file` is a table. If not, the options for tables are refused."""
    if file:
        from tzoo.tasks.input_files import holds_rows

        if holds_rows(model, file):
            return True
    if columns or prefix is not None:
        flag = "--column" if columns else "--prefix"
        raise TzooError(f"{flag}: only a table has it. Give one, such as a .csv, with --file.")
    return False


def placed(model: "Model", device: str | None) -> "Model":
    from tzoo.ops.hardware import default_device

    try:
        return model.to(device or default_device())
    except (RuntimeError, AssertionError) as error:
        raise TzooError(f"--device {device}: {str(error).splitlines()[0]}. Try cpu.") from None


def _is_image(result: Mapping[str, Any]) -> bool:
    return hasattr(result["input"], "getbands")


def _shown(given: Any) -> str:
    if isinstance(given, Mapping):
        given = tuple(given["passages"])
    if isinstance(given, tuple | list):
        return (" | " if isinstance(given, tuple) else " ").join(given)
    return given if isinstance(given, str) else "(image)"


def _paired(texts: list[str]) -> list[Any]:
    if len(texts) % 2:
        raise TzooError(f"--pairs takes texts two at a time, and got {len(texts)}. Quote each.")
    return list(zip(texts[::2], texts[1::2], strict=True))


def _answers(result: Mapping[str, Any]) -> list[str]:
    if "value" in result:
        share = f" ({result['probability']:.1%})" if "probability" in result else ""
        return [f"{result['value']:.6g}{share}"]
    if "embedding" in result:
        return [" ".join(f"{number:.7g}" for number in result["embedding"])]
    if "answers" in result:
        found, none = "{score:6.3f}  {answer} [{start}:{end}]", "{score:6.3f}  (no answer)"
        return [(found if it["answer"] else none).format(**it) for it in result["answers"]]
    if "words" in result:
        tags = " ".join(f"{word['word']}/{word['label'] or '?'}" for word in result["words"])
        form = "{probability:6.1%}  {label}  {text} [{start}:{end}]"
        return [tags, *(form.format(**entity) for entity in result.get("entities", ()))]
    if "masks" in result:
        ranked = [[f"{c['token']!r} {c['probability']:.1%}" for c in m] for m in result["masks"]]
        return [result["filled"], *map(", ".join, ranked)]
    lines = [f"{share:6.1%}  {name}" for name, share in result["probabilities"].items()]
    return [", ".join(result["labels"]) or "(no label)", *lines] if "labels" in result else lines
