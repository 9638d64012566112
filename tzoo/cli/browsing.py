"""Commands that look things up: list, show, init."""

import os
import re
import shlex
import shutil
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from tzoo.cli.output import AsJson, print_json
from tzoo.core import registry
from tzoo.core.documents import read_yaml
from tzoo.core.errors import TzooError, suggest
from tzoo.core.outputs import Output
from tzoo.core.shipped import find_config, shipped_configs

app = typer.Typer()

# A copy is the user's to edit, so no earlier one is ever replaced.
NEW_CONFIG = Output("a new config", lambda _: ())


@app.command("list")
def list_names(
    kind: Annotated[
        str | None, typer.Argument(help="Such as attention or task; or run or experiment.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the names that a config can use, and the shipped runs and experiments."""
    kinds = [*registry.kinds(), "run", "experiment"]
    if kind is not None and kind not in kinds:
        raise TzooError(f"no kind named '{kind}'. {suggest(kind, kinds)}")
    found = {name: _entries(name) for name in ([kind] if kind else kinds)}
    if as_json:
        print_json([entry for entries in found.values() for entry in entries])
        return
    width = max((len(entry["name"]) for entries in found.values() for entry in entries), default=0)
    for name, entries in found.items():
        print(name, *(f"  {e['name']:{width}}  {e['summary']}" for e in entries), "", sep="\n")
    print("`tzoo show NAME` gives a part's options; `tzoo init NAME` copies a run or experiment.")


def _entries(kind: str) -> list[dict[str, Any]]:
    if kind in registry.kinds():
        return [
            {"kind": kind, "name": entry.name, "summary": entry.summary, "paper": entry.paper}
            for entry in registry.entries(kind).values()
        ]
    return [
        {"kind": kind, "name": name, "summary": _first_comment(path), "paper": ""}
        for name, path in shipped_configs().items()
        if _is_run(path) == (kind == "run")
    ]


def _is_run(shipped: Path) -> bool:
    return shipped.parent.name == "runs"


def _first_comment(path: Path) -> str:
    """The first sentence of the comment that opens a file."""
    comment = re.match(r"(#.*\n)*", path.read_text(encoding="utf-8"))
    words = comment[0].replace("#", " ").split() if comment else []
    return re.split(r"(?<=[.?])\s(?=[A-Z`])", " ".join(words))[0]


@app.command()
def show(
    name: Annotated[str, typer.Argument(help="A name or KIND/NAME from `tzoo list`, or train.")],
    as_json: AsJson = False,
) -> None:
    """Show a part's options, their defaults and its paper."""
    try:
        entries = [] if name == "train" else registry.find(name)
    except TzooError:
        if name not in shipped_configs():
            raise
        raise TzooError(f"'{name}' is a shipped file. `tzoo init {name}` copies it.") from None
    from tzoo.analysis.reference.entries import describe_entry, describe_training, inline

    pages = [describe_entry(entry) for entry in entries] or [describe_training()]
    if as_json:
        print_json(pages)
        return
    width, pad = shutil.get_terminal_size().columns, " " * 6
    for page in pages:
        preset = f" (a preset of {page['preset_of']})" if page["preset_of"] else ""
        print(f"{page['kind']}/{page['name']}{preset}: {page['summary']}")
        if page["paper"]:
            print(f"Paper: {page['paper']}")
        print(f"\n{page['doc']}\n" if page["doc"] not in ("", page["summary"]) else "")
        for option in page["options"]:
            default = "(required)" if option["required"] else inline(option["default"])
            print(f"  {option['name']}: {default}    # {option['type']}")
            print(textwrap.fill(option["doc"], width, initial_indent=pad, subsequent_indent=pad))
        print("" if page["options"] else "It takes no options.\n")


@app.command()
def init(
    name: Annotated[str, typer.Argument(help="A shipped run or experiment; see `tzoo list`.")],
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A file or folder. [default: NAME.yaml]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Copy a shipped run or experiment to edit, with the run that it is based on."""
    shipped = shipped_configs()
    if name not in shipped:
        raise TzooError(f"no shipped run or experiment named '{name}'. {suggest(name, shipped)}")
    out = (out or Path()).expanduser()
    target = out if out.suffix in (".yaml", ".yml") else out / f"{name}.yaml"
    copies = _copies(shipped[name], target)
    for path, text in list(copies.items())[1:]:
        if path.is_file() and path.read_bytes() == text.encode():
            del copies[path]  # two experiments may share one base
    for path in copies:
        if os.path.lexists(path):
            raise TzooError(f"{path}: exists already. Move it, or choose a folder with --out.")
        NEW_CONFIG.check(path)
    for path, text in copies.items():
        with NEW_CONFIG.writing(path) as draft:
            draft.write_bytes(text.encode())
    if as_json:
        print_json({"files": [str(path) for path in copies]})
        return
    command = shlex.join(["tzoo", "train" if _is_run(shipped[name]) else "compare", str(target)])
    print(f"Wrote {' and '.join(map(str, copies))}. Edit, then run: {command}")


def _copies(source: Path, target: Path) -> dict[Path, str]:
    """The text of each file to write, with `base` pointing at the copy beside it."""
    text = source.read_text(encoding="utf-8")
    base = read_yaml(source).get("base")
    if not isinstance(base, str):
        return {target: text}
    found = find_config(base, source.parent)
    beside = target.with_name(f"base_{found.name}" if found.name == target.name else found.name)
    text = re.sub(r"^base: *\S+", f"base: {beside.name}", text, count=1, flags=re.MULTILINE)
    return {target: text} | _copies(found, beside)
