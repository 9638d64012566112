"""Writes the pages of names and options: `python -m tzoo.analysis.reference.catalogue docs`."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tzoo.analysis.conformance.subjects import BLOCK_KINDS, FAMILIES, option_of
from tzoo.analysis.reference.entries import describe_entry, inline
from tzoo.blocks.patterns.base import Pattern
from tzoo.core import registry
from tzoo.core.errors import TzooError
from tzoo.core.options import choose
from tzoo.ops.attention.plan import AttentionPlan
from tzoo.ops.tokens import Tokens

SIDE = 6  # pictures show SIDE x SIDE tokens, so that they can be a square of patches as well
PICTURED: dict[str, dict[str, int]] = {
    "sliding_window": {"window": 7},
    "longformer": {"window": 5, "dilation": 2, "global_tokens": 2},
    "bigbird": {"block_size": 3, "global_blocks": 1, "random_blocks": 1},
    "lsh": {"buckets": 4, "window": 4, "hashes": 1},
    "neighbourhood": {"size": 3},
    "shifted_window": {"size": 3, "shift": 1},
    "prefix": {"length": 12},
    "top_k": {"k": 4},
    "segment_memory": {"segment": 9, "memory": 6},
}
# Values of plain options that some block might not take.
PROBED: list[tuple[str, Any]] = [
    ("kv_heads", 1),
    ("attention_dropout", 0.1),
    ("attention_scale", 1.0),
    ("qk_norm", True),
    ("norm_position", "post"),
    ("kernel", "tiled"),
    ("head", {"type": "classifier", "pooling": "cls"}),
    ("patch_size", 7),
]

INTRODUCTION = """\
<!-- Made from registry.yaml by `python -m tzoo.analysis.reference.catalogue docs`. Do not edit. -->
# Catalogue

Every name that a config can use. A block is a name, or a mapping with `type` and its options, as in
`attention: {type: sliding_window, window: 128}`. Any block works with any other, apart from the
[refused pairs](#refused-pairs). [Extending](extending.md) shows how to add your own.

In the pictures each row is a query and its dark cells are the keys that it sees: in a bidirectional
stack on the left, and in a causal one on the right."""

OPTIONS_INTRODUCTION = """\
<!-- Made from registry.yaml by `python -m tzoo.analysis.reference.catalogue docs`. Do not edit. -->
# Options of tasks, data and optimizers

Each name below is given as a mapping with `type`, as in `data: {type: text, length: 512}`. Names
that take no options, and those of models, are in the [catalogue](catalogue.md).
[Run files](commands.md#run-files) shows where each kind goes, and
[generation](generation.md#options) has the keys of `generation`."""


def files() -> dict[str, str]:
    """The text of each page and picture, by its path below the docs folder."""
    pictures = {
        f"patterns/{entry.name}.svg": _picture(part)
        for entry in _entries("attention")
        if (part := choose("attention", _pictured(entry.name))).attention_mask
    }
    pages = {"catalogue.md": _sections(pictures), "options.md": _option_sections()}
    return {name: "\n\n".join(sections) + "\n" for name, sections in pages.items()} | pictures


def refused_pairs() -> dict[str, list[tuple[str, str]]]:
    """For each reason, the pairs of a setting and a family or other setting that it refuses."""
    kinds = [kind for kind in BLOCK_KINDS if kind != "model"]
    settings = [
        (option_of(kind), entry.name) for kind in kinds for entry in _entries(kind)
    ] + PROBED
    refused: dict[str, list[tuple[str, str]]] = {}

    def note(reason: str, *pair: tuple[str, Any]) -> None:
        first, second = (f"{key}: {inline(value)}" for key, value in pair)
        if (first, second) not in refused.setdefault(reason, []):
            refused[reason].append((first, second))

    for family in FAMILIES:
        known, taken = choose("model", family).dump(), []
        for setting in (setting for setting in settings if setting[0] in known):
            if reason := _refusal(family, [setting]):
                note(reason, setting, ("type", family))
            else:
                taken.append(setting)
        for first, second in combinations(taken, 2):
            if first[0] != second[0] and (reason := _refusal(family, [first, second])):
                note(reason, first, second)
    return refused


def _refusal(family: str, settings: Iterable[tuple[str, Any]]) -> str | None:
    try:
        choose("model", {"type": family, **dict(settings)})
    except TzooError as error:
        return str(error).rpartition("cannot be used here: ")[2]
    return None


def _entries(kind: str) -> list[registry.Entry]:
    return [entry for entry in registry.entries(kind).values() if entry.built_in]


def _pictured(name: str) -> dict[str, Any]:
    return {"type": name, **PICTURED.get(name, {})}


def _sections(pictures: dict[str, str]) -> Iterator[str]:
    yield INTRODUCTION
    yield "## Families"
    families = [describe_entry(entry) for entry in _entries("model") if not entry.options]
    shared: list[dict[str, Any]] = []
    for group in (families, [family for family in families if family["name"] != "vit"]):
        common = [o for o in group[0]["options"] if all(o in f["options"] for f in group)]
        names = ", ".join(f"`{family['name']}`" for family in group)
        yield f"Options of {names}:\n\n{_options([o for o in common if o not in shared])}"
        shared = common
    for family in families:
        yield from _entry(family | {"options": [o for o in family["options"] if o not in shared]})
    yield "## Presets\n\nA preset is a family with options, any of which can be overridden."
    presets = (entry for entry in _entries("model") if entry.options)
    rows = [(f"`{e.name}`", e.summary, f"`{inline(e.options)}`", e.paper) for e in presets]
    yield _table(["name", "what it is", "options", "paper"], rows)
    for kind in (kind for kind in BLOCK_KINDS if kind != "model"):
        yield f"## `{kind}`"
        if not _entries(kind):
            yield f"None is built in. [Writing parts](parts.md) shows some for `{option_of(kind)}`."
        for entry in _entries(kind):
            yield from _entry(describe_entry(entry))
            if kind == "attention" and (path := f"patterns/{entry.name}.svg") in pictures:
                caption = inline(_pictured(entry.name))
                yield f"![The pairs that {entry.name} allows]({path})\n\n`{caption}`"
    yield "## Refused pairs\n\nThese have no meaning, and are refused when the config is read."
    yield _table(["this", "with", "because"], _refusal_rows())
    yield "## Training and data\n\n`tzoo show NAME` gives the options of each."
    others = (e for kind in registry.kinds() if kind not in BLOCK_KINDS for e in _entries(kind))
    rows = [(e.kind, f"`{e.name}`", e.summary, e.paper) for e in others]
    yield _table(["kind", "name", "what it is", "source"], rows)


def _option_sections() -> Iterator[str]:
    yield OPTIONS_INTRODUCTION
    kinds = [kind for kind in registry.kinds() if kind not in BLOCK_KINDS]
    yield "Kinds: " + ", ".join(f"[`{kind}`](#{kind})" for kind in kinds) + "."
    for kind in kinds:
        yield f"## `{kind}`"
        first_with: dict[str, str] = {}  # many options are inherited, and are described once
        for entry in (entry for entry in _entries(kind) if entry.target):
            options = describe_entry(entry)["options"]
            # The options of generation have a page of their own.
            own = [o for o in options if not o["name"].startswith("generation.")]
            if not own:
                continue
            yield f"### `{entry.name}`"
            owners: dict[str, list[dict[str, Any]]] = {}
            for option in own:
                owner = first_with.setdefault(repr(option), entry.name)
                owners.setdefault(owner, []).append(option)
            if entry.name in owners:
                yield _options(owners.pop(entry.name))
            for owner, shared in owners.items():
                names = ", ".join(f"`{option['name']}`" for option in shared)
                yield f"As in [`{owner}`](#{owner}): {names}."


def _entry(page: dict[str, Any]) -> Iterator[str]:
    yield f"### `{page['name']}`"
    yield page["summary"] + (f" {page['paper']}." if page["paper"] else "")
    if details := page["doc"].partition("\n\n")[2]:
        yield details
    if page["options"]:
        yield _options(page["options"])


def _options(options: list[dict[str, Any]]) -> str:
    def default(option: dict[str, Any]) -> str:
        return "required" if option["required"] else f"`{inline(option['default'])}`"

    rows = [(f"`{o['name']}`", o["type"], default(o), o["doc"]) for o in options]
    return _table(["option", "type", "default", "meaning"], rows)


def _refusal_rows() -> Iterator[tuple[str, str, str]]:
    for reason, pairs in refused_pairs().items():
        for first, group in groupby(sorted(pairs), lambda pair: pair[0]):
            others = ", ".join(f"`{second}`" for _, second in group)
            yield f"`{first}`", others, reason[0].upper() + reason[1:]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    escaped = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)


def _picture(pattern: Pattern) -> str:
    count = SIDE**2
    tokens = Tokens.run(count, torch.device("cpu"))
    tokens = tokens.marked(row=tokens.position // SIDE, column=tokens.position % SIDE)
    keys = torch.from_numpy(np.random.RandomState(0).standard_normal((1, 1, count, 8)))
    shapes = []
    for causal in [False] if pattern.needs_grid else [False, True]:
        left = causal * (count + 4)
        mask = AttentionPlan.of(pattern, causal, tokens, count, keys).mask
        if pattern.reads_scores:
            mask = mask & pattern.keeps((keys.roll(1, -1) @ keys.mT).where(mask, -torch.inf))
        runs = (
            f"M{left + run.start()} {y}h{len(run[0])}v1H{left + run.start()}z"
            for y, row in enumerate(mask[0, 0].int().tolist())
            for run in re.finditer("1+", "".join(map(str, row)))
        )
        shapes.append(f'<path fill="#e4e9f0" d="M{left} 0h{count}v{count}H{left}z"/>')
        shapes.append(f'<path fill="#2c5d9b" d="{"".join(runs)}"/>')
    width = left + count
    size = f'width="{4 * width}" height="{4 * count}" viewBox="0 0 {width} {count}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} shape-rendering="crispEdges">'
    return "\n".join([opening, *shapes, "</svg>\n"])


if __name__ == "__main__":
    for name, text in files().items():
        target = Path(sys.argv[1], name)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8")
