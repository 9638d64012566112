"""The `tzoo` command."""

import atexit
import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

from tzoo.cli import (
    browsing,
    checking,
    comparing,
    exporting,
    generating,
    inspecting,
    predicting,
    quantizing,
    running,
)
from tzoo.core.errors import TzooError
from tzoo.core.registry import add_registry

app = typer.Typer(
    help="Compose Transformers from named parts, train them, and learn which is better.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (
    browsing,
    running,
    predicting,
    comparing,
    generating,
    checking,
    inspecting,
    quantizing,
    exporting,
):
    app.add_typer(commands.app)


@app.callback()
def options(
    registry: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="A registry of your own blocks; before or after COMMAND."
        ),
    ] = None,
) -> None:
    for file in registry or []:
        add_registry(file)


def _registries_first(arguments: list[str]) -> list[str]:
    """Moves `--registry FILE` before the command, so that every command takes it."""
    front: list[str] = []
    rest: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            rest += [argument, *remaining]
        elif argument == "--registry":
            front += [argument, next(remaining, "")]
        else:
            (front if argument.startswith("--registry=") else rest).append(argument)
    return front + rest


def main() -> None:
    # Importing torch makes a million objects that all stay: collecting among them doubles its time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        app(_registries_first(sys.argv[1:]), prog_name="tzoo")
    except TzooError as error:
        print(error, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
