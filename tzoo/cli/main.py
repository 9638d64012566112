"""The `tzoo` command."""

import atexit
import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

from tzoo.cli import (
    browsing,
    caching,
    checking,
    comparing,
    exporting,
    generating,
    inspecting,
    predicting,
    quantizing,
    running,
)
from tzoo.core.errors import TzooError, is_out_of_memory, reporting_os_errors
from tzoo.core.process import survive_closed_pipes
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
    caching,
):
    app.add_typer(commands.app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("tzoo", version("tzoo"))
        raise typer.Exit


@app.callback()
def options(
    registry: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="A registry of your own blocks; before or after COMMAND."
        ),
    ] = None,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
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
    # Importing torch creates a million long-lived objects, and collecting meanwhile doubles its
    # time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    survive_closed_pipes()
    try:
        with reporting_os_errors():
            try:
                app(_registries_first(sys.argv[1:]), prog_name="tzoo")
            finally:
                if sys.stdout:
                    sys.stdout.flush()  # here, where a full disk can still be reported
    except TzooError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        print("out of memory. Use a smaller model, batch or length.", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
