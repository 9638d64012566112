"""All that an inspection finds, from Python or for the page."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tzoo.analysis.inspection.inputs import Shown, read_input, reader_of
from tzoo.analysis.inspection.maps import Maps, patch_rollout, record_maps
from tzoo.blocks.heads import Classifier
from tzoo.core.errors import TzooError
from tzoo.core.outputs import Output
from tzoo.decoding.generate import Decoding
from tzoo.hub import sources
from tzoo.models.base import Family, Model
from tzoo.models.vit import Vit
from tzoo.tasks.prediction import predict

if TYPE_CHECKING:
    from tzoo.analysis.inspection.ablation import Ablation

EXAMPLES = 256
MARK = '<meta name="generator" content="tzoo inspect">'


def _own_page(path: Path) -> list[str]:
    if not path.is_file():  # opening a pipe would wait for ever
        return []
    with path.open("rb") as file:
        return [path.name] if MARK.encode() in file.read(512) else []


PAGE = Output("a page of tzoo inspect", _own_page)


@dataclass
class Inspection:
    source: str
    options: Family
    shown: Shown
    maps: list[Maps]
    rollout: Tensor | None
    """For an image: (rows, columns) of patches."""
    prediction: dict[str, Any] | None
    ablation: "Ablation | None"

    @property
    def heads(self) -> list[dict[str, Any]]:
        """A row for each head: its `entropy`, mean `distance`, and `change` if it was ablated."""
        changes = self.ablation.changes if self.ablation else {}
        return [
            {
                "layer": (name := maps.name_of(layer)),
                "head": head,
                "entropy": maps.entropy[index, head].item(),
                "distance": None if maps.distance is None else maps.distance[index, head].item(),
                "change": changes[name][head] if name in changes else None,
            }
            for maps in self.maps
            for index, layer in enumerate(maps.layers)
            for head in range(maps.weights.shape[1])
        ]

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
    rollout = patch_rollout(options, maps[0].weights) if isinstance(options, Vit) else None
    return Inspection(str(source), options, shown, maps, rollout, prediction, ablation)


def _load(source: str | Path, overrides: Mapping[str, Any]) -> Model:
    changes = {key.removeprefix("model."): value for key, value in overrides.items()}
    for key in (key for key in overrides if not key.startswith("model.")):
        raise TzooError(f"{key}: only ablation reads it. Ask for ablate, or change model.OPTION.")
    return sources.load(source, **changes).to("cuda" if torch.cuda.is_available() else "cpu")
