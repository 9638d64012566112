"""A trained model's metrics, on the data of its run or on other data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tzoo.core.documents import merge, read_yaml
from tzoo.core.errors import TzooError
from tzoo.core.options import choose as choose_part
from tzoo.core.options import parse
from tzoo.core.storage import read_json
from tzoo.hub import sources
from tzoo.models.base import Model
from tzoo.training.choices import choose, describe_hardware, pick_device
from tzoo.training.config import Run, overridden
from tzoo.training.folder import FORMAT, RunFolder
from tzoo.training.runner import on_devices
from tzoo.training.scoring import score
from tzoo.training.settings import Train
from tzoo.training.setup import Setup, prepare

_KEPT = ("batch_size", "batch_tokens", "eval_batch_size", "accumulate")
_LANGUAGE_TASKS = {"decoder": "causal_lm", "encoder": "masked_lm", "seq2seq": "seq2seq"}
_TASKS = {"classifier": "classification", "token_classifier": "token_classification"}
_DATA = {
    "causal_lm": "text",
    "masked_lm": "text",
    "span_corruption": "text",
    "seq2seq": "parallel",
    "contrastive": "captions",
}


def evaluate(source: str | Path, overrides: Mapping[str, Any] | None = None) -> dict[str, float]:
    """`val/` and `test/` metrics. `overrides` changes the data, the task or the model's blocks."""
    return on_devices(evaluation_setup(source, overrides), _score_all)


def evaluation_setup(source: str | Path, overrides: Mapping[str, Any] | None) -> Setup:
    folder, overrides = RunFolder(Path(source).expanduser()), overrides or {}
    if folder.result.exists():
        document = _own_run(folder)
    elif "data" not in merge({}, overrides):
        sources.options_of(source)  # a mistyped source is the first thing to mend
        raise TzooError(f"{source}: name the data to evaluate on, as in data.test=FILE.")
    else:
        document = _implied_run(sources.outline(source), merge({}, overrides).get("task"))
    document = overridden(document | {"model": {"from": str(source)}}, {"train.steps": 0})
    run = parse(Run, overridden(document, overrides))
    if run.train.steps != 0:
        raise TzooError("train: evaluation takes no budget. Fine-tune with `tzoo train`.")
    return prepare(run)


def _own_run(folder: RunFolder) -> dict[str, Any]:
    """The run's task, data and batches; on the same hardware its precision, and so its figures."""
    stored, result = read_yaml(folder.config), read_json(folder.result, FORMAT)
    train = {key: stored["train"][key] for key in _KEPT}
    if result["hardware"]["device"] == describe_hardware(pick_device(parse(Train, {})))["device"]:
        train["precision"] = result["choices"]["precision"]
    task = choose_part("task", stored["task"], folder.config).scored
    data = {key: value for key, value in stored["data"].items() if not key.endswith("tokenizer")}
    return {"task": task.dump(), "data": data, "train": train}


def _implied_run(model: Model, asked: Any) -> dict[str, Any]:
    """The task that the model was trained on or that its head suggests, and data of that kind."""
    options = model.options.dump()
    head = options["head"]["type"]
    implied = _LANGUAGE_TASKS.get(options["type"]) if head == "lm" else _TASKS.get(head)
    if options["type"] == "dual_encoder":
        implied = "contrastive"
    if implied == "classification" and options["num_classes"] == 1:
        implied = "regression"
    task = merge(model.task or implied, asked or {})
    if "type" not in (task := {"type": task} if isinstance(task, str) else task):
        raise TzooError("task: this model has no head to tell its task by. Add task=NAME.")
    data = _DATA.get(task["type"], "images" if model.preprocess else "table")
    return {"task": task, "data": {"type": data}}


def _score_all(setup: Setup) -> dict[str, float]:
    device = pick_device(setup.run.train)
    model, precision = setup.build_model().to(device), choose(setup, device).precision
    return {
        f"{split}/{name}": value
        for split in ("val", "test")
        if split in setup.data.splits
        for name, value in score(model, setup, split, precision).values.items()
    }
