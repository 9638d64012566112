"""Checks each example of a user's own task.

The harness scores an example that it cannot make sense of as wrong, or fails only once the model
has been trained.
"""

from itertools import islice, product
from typing import Any

from tzoo.core.errors import TzooError, suggest

FIELDS = ("doc_to_text", "doc_to_target")
_MADE_UP_ANSWERS = {
    "multiple_choice": (-1.0, False),
    "loglikelihood": (-1.0, False),
    "loglikelihood_rolling": -1.0,
}


def refuse_missing(value: Any) -> Any:
    """For a template's `finalize`, since Jinja would write a missing value as 'None'."""
    if value is None:
        raise TzooError(
            "it lacks a value that a template writes. Fill it in, or remove the example"
        )
    return value


def check_examples(task: Any, limit: int | None) -> None:
    """Its templates must be rendered with `refuse_missing`."""
    for key in FIELDS:
        _check_column(task, key)
    numbered = enumerate(islice(task.eval_docs, limit), 1)
    # Missing values go first, as one empty cell of a CSV file turns its column into floats.
    for check, (number, example) in product((_check_values, _check_choices), numbered):
        try:
            check(task, example)
        except TzooError as error:
            raise TzooError(f"example {number:,}: {error}.") from None


def check_shots(task: Any) -> None:
    asked = task.get_config("num_fewshot")
    if asked and asked > (held := len(task.fewshot_docs() or ())):
        raise TzooError(
            f"num_fewshot: is {asked}, but there are {held} examples to draw. Lower it."
        )


def check_metrics(task: Any) -> None:
    """The first example's requests must have been built."""
    if task.config.process_results or task.OUTPUT_TYPE not in _MADE_UP_ANSWERS:
        return
    answers = [_MADE_UP_ANSWERS[task.OUTPUT_TYPE]] * len(task.instances)
    given = task.process_results(task.instances[0].doc, answers)
    if lacking := [name for name in task.higher_is_better() if name not in given]:
        raise TzooError(
            f"metric_list: a {task.OUTPUT_TYPE} task has no '{lacking[0]}'. Remove it, or change "
            "output_type."
        )


def _check_column(task: Any, key: str) -> None:
    """The harness takes a misspelt column for a text that is the same in all examples."""
    word, choices = task.get_config(key), task.get_config("doc_to_choice")
    known = [*task.features, *(choices if isinstance(choices, list) else ())]
    if isinstance(word, str) and word.isidentifier() and word not in known:
        raise TzooError(
            f"{key}: the data has no column '{word}'. {suggest(word, task.features)} For the word "
            f"itself, write \"{{{{'{word}'}}}}\"."
        )


def _check_values(task: Any, example: dict[str, Any]) -> None:
    text, target = task.doc_to_text(example), task.doc_to_target(example)
    for key, value in zip(FIELDS, (text, target), strict=True):
        if value is None:
            raise TzooError(f"it has no value for {key}. Fill it in, or remove the example")


def _check_choices(task: Any, example: dict[str, Any]) -> None:
    if task.OUTPUT_TYPE != "multiple_choice":
        return
    choices = task.doc_to_choice(example)
    if not (choices and isinstance(choices, list) and all(isinstance(it, str) for it in choices)):
        raise TzooError(f"doc_to_choice: expected a list of texts (got {choices!r:.200})")
    if task.config.process_results:  # it reads the answer in its own way
        return
    right = task.doc_to_text(example) if task.multiple_input else task.doc_to_target(example)
    places = range(len(choices))
    for answer in right if isinstance(right, list) else [right]:
        is_place = isinstance(answer, int) and answer in places
        if not is_place and (isinstance(right, list) or answer not in choices):
            raise TzooError(
                f"its answer {answer!r:.200} is none of the choices {choices!r:.200}. Give the "
                f"choice's text, or its place as a whole number from 0 to {places[-1]}"
            )
