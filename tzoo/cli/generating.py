"""The command that writes text."""

import re
import sys
from collections import defaultdict
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tzoo import api
from tzoo.cli.conversing import converse
from tzoo.cli.output import AsJson, print_json
from tzoo.cli.predicting import Columns, Prefix, placed, reads_table, refuse_file_names
from tzoo.cli.running import ModelName
from tzoo.core.documents import merge, parse_overrides
from tzoo.core.errors import TzooError

if TYPE_CHECKING:
    from tzoo.decoding.texts import Encoded
    from tzoo.decoding.truncation import Completion
    from tzoo.models.base import Model

app = typer.Typer()

NEW_TOKENS = 200


@app.command()
def generate(
    model: ModelName,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TEXT] [KEY=VALUE]...",
            help="The prompt, unless --file is given; without one, a chat model converses. Then "
            "options such as num_beams=5, temperature=0.8, top_p=0.9, seed=0, max_new_tokens=50 "
            "or model.attention=dense.",
        ),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", metavar="FILE", help="Answer each line or table row with one line."),
    ] = None,
    column: Columns = None,
    prefix: Prefix = None,
    chat: Annotated[
        bool | None,
        typer.Option(
            "--chat/--no-chat",
            help="Put the prompt in the chat template. By default, if the model has one.",
            show_default=False,
        ),
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A chat's system prompt.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Lines computed at once.")] = 32,
    special_tokens: Annotated[
        bool, typer.Option("--special-tokens", help="Read and show tokens such as <extra_id_0>.")
    ] = False,
    regex: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="The new text must match it.")
    ] = None,
    json_schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The new text must be JSON that fits it.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
    device: Annotated[str | None, typer.Option(help="[default: a GPU if there is one]")] = None,
    as_json: AsJson = False,
) -> None:
    """Continue, answer or translate a text or a file of them, or hold a conversation."""
    prompts: list[Any]  # a table's row with a system prompt is a list of messages
    prompts, overrides = ([], arguments or []) if file else _prompt_and_options(arguments or [])
    options = merge({}, parse_overrides(overrides))
    swaps = options.pop("model", {})
    if not isinstance(swaps, dict):
        raise TzooError("model: name the option to change, as in model.attention=dense.")
    if "dtype" in swaps:
        raise TzooError(f"model.dtype: is no option of a model. Write --dtype {swaps['dtype']}.")

    from tzoo.data.files import read_chunks, read_lines
    from tzoo.decoding import texts, turns
    from tzoo.decoding.options import Generation
    from tzoo.decoding.prompts import has_source
    from tzoo.decoding.truncation import Completion, losses
    from tzoo.tasks.input_files import table_inputs

    if regex is not None:
        options["regex"] = regex
    if json_schema:
        options["json_schema"] = "".join(read_chunks(json_schema))
    refuse_file_names(prompts)
    loaded = placed(api.load(model, dtype=dtype, **swaps), device)
    if (draft := options.get("assistant_model")) is not None:
        options["assistant_model"] = placed(api.load(str(draft), dtype=dtype), device)
    chats = bool(turns.template_for(loaded, chat, system is not None))
    if reads_table(loaded, file, column, prefix):
        prompts = table_inputs(loaded, file, column, prefix)
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise TzooError(f"{file}: a prompt is one text. Name its column with --column.")
    elif file:
        prompts = list(read_lines(file))
    elif not prompts:
        taken = f" '{overrides[0]}' is taken as an option." if overrides else ""
        if not (chats and not as_json and converse(loaded, system, special_tokens, options)):
            raise TzooError(f"there is nothing to continue.{taken} Give a TEXT, or --file FILE.")
        return
    copies = Generation.over(loaded.generation, options).num_return_sequences
    lead = "" if file or chats or has_source(loaded) else prompts[0]
    streams = not (file or as_json or copies > 1)
    # A blank line is answered by a blank line, so that the output stays aligned with the file.
    asked = [line for line, prompt in enumerate(prompts) if str(prompt).strip() or not file]
    encodings = texts.encode(
        loaded, [prompts[line] for line in asked], special_tokens, chats, system
    )
    encoded, sizes = dict(zip(asked, encodings, strict=True)), [len(it.ids) for it in encodings]
    by_context = defaultdict(list)
    for line, size in zip(asked, sizes, strict=True):
        by_context[_context(loaded, size)].append(line)
    results = [Completion("", cut_off=False)] * (len(prompts) * copies)
    notes: list[Warning | str] = []
    for context, lines in by_context.items():
        chosen = {"context": context} | ({} if chats else _length(loaded, options)) | options
        if streams:
            written = [_print_stream(loaded, encoded[0], lead, special_tokens, chosen)]
        else:
            group = [encoded[line] for line in lines]
            written = texts.completions(loaded, group, batch_size, special_tokens, **chosen)
        places = [line * copies + copy for line in lines for copy in range(copies)]
        found = dict(zip(places, written, strict=True))
        results = [found.get(place, blank) for place, blank in enumerate(results)]
        notes += losses(loaded, found, Generation.over(loaded.generation, chosen), options)
    window = None if "context" in options else _training_window(loaded)
    if window and max(sizes, default=0) > window:
        notes.append(
            f"a prompt has {max(sizes)} tokens, and the model was trained on {window} at a time. "
            f"If it writes nonsense, set context={window} to give it only the end."
        )
    if as_json:
        by_line = [results[start : start + copies] for start in range(0, len(results), copies)]
        print_json([_as_json(*pair) for pair in zip(prompts, by_line, strict=True)])
    elif file:
        for result in results:
            print(" ".join(result.text.splitlines()))
    elif not streams:
        print(*(lead + result.text for result in results), sep="\n\n")
    for note in notes:
        print(f"tzoo: {note}", file=sys.stderr)
    # So that a script does not take half a match for a whole one.
    if options.keys() & {"regex", "json_schema"} and any(result.cut_off for result in results):
        raise typer.Exit(1)


def _prompt_and_options(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The prompt is the first argument that does not set an option."""
    from tzoo.decoding.options import Generation

    def sets_option(argument: str) -> bool:
        key = re.match(r"([a-z_]+)[\w.]*=", argument)
        known = ["model", *Generation.model_fields]
        # A misspelt option must be refused as one, not continued as a text.
        return bool(key and get_close_matches(key[1], known, cutoff=0.8))

    for place, argument in enumerate(arguments):
        if not sets_option(argument):
            return [argument], arguments[:place] + arguments[place + 1 :]
    return [], arguments


def _print_stream(
    model: "Model", prompt: "Encoded", lead: str, special_tokens: bool, options: dict[str, Any]
) -> "Completion":
    from tzoo.decoding.texts import streamed_completion

    pieces = streamed_completion(model, prompt, special_tokens, **options)
    try:
        while True:
            print(lead + next(pieces), end="", flush=True)
            lead = ""
    except StopIteration as end:
        print(lead, flush=True)
        return end.value


def _as_json(prompt: Any, results: "list[Completion]") -> dict[str, Any]:
    return {
        "input": prompt,
        "outputs": [result.text for result in results],
        "cut_off": [result.cut_off for result in results],
    }


def _training_window(model: "Model") -> int | None:
    """The length of a decoder's rows in training, if it has never read a longer text."""
    from tzoo.decoding.prompts import has_source

    # A pretrained or recurrent-memory model can handle more than the length of its last run.
    if has_source(model) or model.origin or model.options.memory_span:
        return None
    return model.trained_length if model.trained_length != model.options.length_limit else None


def _context(model: "Model", prompt_size: int) -> int | None:
    """Returns the default `context` of a decoder, which is usually its position limit.

    A model trained only on short texts writes nonsense past that length, so its context is the
    training length instead, unless the prompt alone would fill it.
    """
    from tzoo.decoding.prompts import has_source

    if has_source(model):
        return None
    window, limit = _training_window(model), model.options.length_limit
    length = min(window, limit or window) if window and prompt_size < window else limit
    return length if length != 1 else None


def _length(model: "Model", given: dict[str, Any]) -> dict[str, int]:
    """Sets a decoder's default `max_new_tokens`, unless the user or checkpoint gives a limit."""
    from tzoo.decoding.options import LIMITS, Generation
    from tzoo.decoding.prompts import has_source

    if has_source(model) or LIMITS & (given.keys() | model.generation.keys()):
        return {}
    settings = Generation.over(model.generation, given)
    return {"max_new_tokens": max(NEW_TOKENS, settings.min_new_tokens or settings.min_length or 0)}
