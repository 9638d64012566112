"""The page of an inspection: one file, with nothing to fetch."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tzoo.analysis.inspection.maps import Maps
from tzoo.analysis.inspection.observations import Observations
from tzoo.core.pages import as_png, templates_of

_TITLES = {
    ("decoder", "cross_attention"): "Cross-attention: the alignment of output and input",
    ("encoder", "attention"): "Self-attention in the encoder",
    ("decoder", "attention"): "Self-attention in the decoder",
}


def page(found: Observations) -> str:
    templates = templates_of(__package__)
    script, style = (
        files(__package__).joinpath(f"page.{it}").read_text("utf-8") for it in ("js", "css")
    )
    options, image = found.options, found.shown.image
    data = {
        "maps": [_packed(maps) for maps in found.maps],
        "grid": getattr(options, "grid", None),
        "rollout": None if found.rollout is None else found.rollout.flatten().tolist(),
    }
    return templates.get_template("page.html").render(
        found=found,
        family=options.entry().name,
        sections=[
            (_TITLES.get((maps.stack, maps.kind), "Self-attention"), maps, _tables(found, maps))
            for maps in found.maps
        ],
        image=None if image is None else _png(image),
        data=data,
        style=style,
        script=script,
        # The browser then runs this script and no other, whatever the input holds.
        script_hash=_text(hashlib.sha256(script.encode()).digest()),
    )


def _packed(maps: Maps) -> dict[str, Any]:
    """Stores each weight in a byte as sqrt(weight / its map's peak), which keeps small ones."""
    peaks = maps.weights.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30)
    levels = maps.weights.abs().div_(peaks).sqrt_().mul_(255).round_().to(torch.uint8)
    return {
        "layers": maps.layers,
        "heads": maps.weights.shape[1],
        "queries": maps.queries,
        "keys": maps.keys,
        "crosses": maps.distance is None,
        "peaks": peaks.flatten().tolist(),
        "levels": _text(levels.numpy().tobytes()),
    }


def _tables(found: Observations, maps: Maps) -> list[dict[str, Any]]:
    tables = [_table("Entropy", "In nats. Low where a query picks few keys.", maps.entropy, ".2f")]
    if maps.distance is not None:
        unit = "tokens" if found.shown.image is None else "pixels"
        note = f"In {unit}, from a query to its keys, by weight."
        tables.append(_table("Mean distance", note, maps.distance, ".1f"))
    if ablation := found.ablation:
        changes = torch.tensor([ablation.changes[maps.name_of(layer)] for layer in maps.layers])
        note = (
            f"With all heads it is {ablation.whole:.4g}, on {ablation.examples:,} examples of "
            f"{ablation.split}. Red is worse without the head, green better."
        )
        largest = changes.nan_to_num(0, 0, 0).abs().max().item()
        form = "+.1f" if largest >= 10 else "+.2f" if largest >= 1 else "+.3f"
        gains = changes * (1 if ablation.higher_is_better else -1)
        tables.append(
            _table(f"Change in {ablation.metric} without a head", note, changes, form, gains)
        )
    return tables


def _table(
    title: str, note: str, values: Tensor, form: str, gains: Tensor | None = None
) -> dict[str, Any]:
    sizes = values.nan_to_num(0, 0, 0).abs()
    sizes = sizes - (sizes.min() if gains is None else 0)
    strengths = (sizes / sizes.max().clamp(min=1e-12)).tolist()

    def cell(layer: int, head: int) -> tuple[str, str, str]:
        tone = "plain" if gains is None else "better" if gains[layer, head] > 0 else "worse"
        return format(values[layer, head].item(), form), tone, f"{strengths[layer][head]:.2f}"

    rows = [[cell(layer, head) for head in range(values.shape[1])] for layer in range(len(values))]
    return {"title": title, "note": note, "rows": rows}


def _png(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels.squeeze(-1) if pixels.shape[-1] == 1 else pixels)
    return f"data:image/png;base64,{as_png(image)}"


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()
