"""All that an inspection finds, from Python or for the page."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from tzoo.analysis.inspection.inputs import read_input, reader_of
from tzoo.analysis.inspection.maps import patch_rollout, record_maps
from tzoo.analysis.inspection.observations import Observations
from tzoo.blocks.heads import Classifier
from tzoo.core.errors import TzooError
from tzoo.core.outputs import Output
from tzoo.decoding.generate import Decoding
from tzoo.hub import sources
from tzoo.models.base import Model
from tzoo.models.vit import Vit
from tzoo.ops.hardware import default_device
from tzoo.tasks.prediction import predict

EXAMPLES = 256
MARK = '<meta name="generator" content="tzoo inspect">'


def _own_page(path: Path) -> list[str]:
    if not path.is_file():  # opening a pipe would wait for ever
        return []
    with path.open("rb") as file:
        return [path.name] if MARK.encode() in file.read(512) else []


PAGE = Output("a page of tzoo inspect", _own_page)


class Inspection(Observations):
    def save(self, path: str | Path) -> Path:
        """Writes one page that needs no other file. It replaces only another such page."""
        from tzoo.analysis.inspection.page import page

        path = Path(path).expanduser()
        with PAGE.writing(path) as draft:
            draft.write_text(page(self), encoding="utf-8")
        return path


def inspect(
    source: Model | str | Path,
    given: Any,
    target: str | None = None,
    ablate: bool = False,
    metric: str | None = None,
    examples: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Inspection:
    if not ablate and (metric or examples is not None):
        raise TzooError("metric and examples say how heads are ablated. Ask for ablate as well.")
    setup = None
    if isinstance(source, Model):
        if ablate or overrides:
            raise TzooError("ablate and overrides need a saved model: name its folder or hf:NAME.")
        model, source = source, ""
    elif ablate:
        from tzoo.training.choices import pick_device
        from tzoo.training.evaluation import evaluation_setup

        setup = evaluation_setup(source, overrides)
        model = setup.build_model().to(pick_device(setup.run.train))
    else:
        model = _load(source, overrides or {})
    with Decoding(model).running():
        reader, prefix = reader_of(model, given)
        shown = read_input(reader, given, target)
        maps = record_maps(reader, shown, prefix)
        options, prediction, ablation = reader.options, None, None
        if isinstance(model.options.head, Classifier):
            prediction = predict(model, [given], top_k=1)[0]
        if setup:
            from tzoo.analysis.inspection.ablation import ablate_heads

            ablation = ablate_heads(
                model, setup, metric, EXAMPLES if examples is None else examples
            )
    rolls_out = options.interface == "vit" and len(maps[0].layers) == options.depth
    rollout = patch_rollout(cast(Vit, options), maps[0].weights) if rolls_out else None
    return Inspection(str(source), options, shown, maps, rollout, prediction, ablation)


def _load(source: str | Path, overrides: Mapping[str, Any]) -> Model:
    changes = {key.removeprefix("model."): value for key, value in overrides.items()}
    for key in (key for key in overrides if not key.startswith("model.")):
        raise TzooError(f"{key}: only ablation reads it. Ask for ablate, or change model.OPTION.")
    return sources.load(source, **changes).to(default_device())
