"""Models in which every two settings that may go together do so at least once.

All of them are built and trained. The checks take far longer, so they are marked slow in each model
whose every setting an earlier model has.
"""

from collections import Counter
from itertools import combinations
from math import prod

import pytest
import torch

import tzoo
from tzoo.analysis.conformance import Report, cases
from tzoo.analysis.conformance.samples import padded
from tzoo.analysis.conformance.subjects import BLOCK_KINDS, FAMILIES
from tzoo.core import registry
from tzoo.core.options import choose

LENGTH = 67  # past a chunk of linear attention, and several times any window below
SIZES = {
    "sliding_window": {"window": 9},
    "longformer": {"window": 6, "dilation": 2, "global_tokens": 2, "global_projections": True},
    "bigbird": {"block_size": 4, "global_blocks": 1, "random_blocks": 2},
    "lsh": {"buckets": 4, "window": 6},
    "neighbourhood": {"size": 3},
    "shifted_window": {"size": 3, "shift": 1},
    "mamba2": {"state": 8, "head_dim": 8},
    "prefix": {"length": 5},
    "segment_memory": {"segment": 4, "memory": 6},
    "relative": {"buckets": 8, "max_distance": 20},
    "rotary_yarn": {"original_length": 32},
    "latent": {"query_rank": 6, "value_dim": 5},
    "hyper_connections": {"streams": 2},
    "softcap": {"cap": 2},
    "moe": {"experts": 3},
    "conv": {"width": 8},
}
# These differ from `rotary_yarn` in their frequencies alone, and each would add a dozen models.
ALIKE = ("rotary_linear", "rotary_llama3")
MODIFIERS = tuple(registry.entries("modifier"))
FACTORS = {
    "type": FAMILIES,
    **{
        kind: tuple(name for name in registry.entries(kind) if name not in ALIKE)
        for kind in BLOCK_KINDS
        if kind not in ("model", "modifier")
    },
    **dict.fromkeys(MODIFIERS, (False, True)),  # any set of them may be listed
    "norm_position": ("pre", "post"),
    "kv_heads": (None, 1),
    "head_dim": (None, 12),
    "qk_norm": (False, True),
    "attention_scale": (None, 1.0),
    "bias": (True, False),
    "dropout": (0.0, 0.1),
    "stochastic_depth": (0.0, 0.2),
    "layer_groups": (None, 1),
    "embedding_dim": (None, 8),
    "embedding_norm": (False, True),
    "target_vocab_size": (None, 40),
    "registers": (0, 2),
}
TAKEN = {family: {"type", *MODIFIERS, *choose("model", family).dump()} for family in FAMILIES}


def sized(name):
    return {"type": name, **SIZES.get(name, {})}


def options_of(row):
    blocks = {key: sized(name) for key, name in row.items() if name in SIZES}
    blocks["modifiers"] = [sized(name) for name in MODIFIERS if row.get(name)]
    row = {key: value for key, value in row.items() if key not in MODIFIERS}
    if row.get("attention") == "longformer" and row.get("head") == "classifier":
        # The head reads a global token, so the last layer's local projections would go unused.
        blocks["attention"]["global_projections"] = False
    elif row.get("attention") == "longformer" and row.get("registers"):
        # No head reads a register. Unless a patch is global too, global projections go unused.
        blocks["attention"]["global_tokens"] += row["registers"]
    return {"head": "none", **row, **blocks, "num_classes": 3}


def refusal(row):
    try:
        choose("model", options_of(row))
    except tzoo.TzooError as error:
        return str(error)
    return None


def pairs_in(row):
    return {frozenset(pair) for pair in combinations(row.items(), 2)}


def cover():
    """Greedily: each row starts from a missing pair, and adds as many more as it can."""
    settings = [(key, value) for key, values in FACTORS.items() for value in values]
    wanted = [pair for pair in combinations(settings, 2) if pair[0][0] != pair[1][0]]
    wanted.sort(key=lambda pair: -prod(len(FACTORS[key]) for key, _ in pair))
    rows, met, uses, refusals = [], set(), Counter(), []

    def extensions(row, key):
        # Of settings that add equally many pairs, the one that has been in the fewest comes first.
        longer = [row | {key: value} for value in ([row[key]] if key in row else FACTORS[key])]
        longer = [each for each in longer if each.keys() <= TAKEN[each["type"]]]
        return sorted(longer, key=lambda each: (-len(pairs_in(each) - met), uses[key, each[key]]))

    for pair in (pair for pair in wanted if frozenset(pair) not in met):
        starts = extensions(dict(pair), "type")
        if not (row := next((start for start in starts if not refusal(start)), None)):
            refusals += map(refusal, starts)
            continue
        for key in FACTORS:
            row = next((each for each in extensions(row, key) if not refusal(each)), row)
        rows.append(pytest.param(row, marks=[pytest.mark.slow] * all(map(uses.get, row.items()))))
        met |= pairs_in(row)
        uses.update(row.items())
    return rows, refusals


ROWS, REFUSALS = cover()


def name_of(row):
    return "-".join(map(str, list(row.values())[:4]))


def checks_of(row):
    options = options_of(row)
    # Each block has these to itself.
    skipped = ["compile", "coordinates", "cuda", "reach", "subquadratic"]
    return cases(f"model/{options.pop('type')}", options=options, skip=skipped, length=LENGTH)


@pytest.mark.parametrize("row", ROWS, ids=name_of)
def test_it_passes_the_checks(row):
    report = Report([case.run() for case in checks_of(row)])
    assert report.passed, str(report)


@pytest.mark.parametrize("row", [it.values[0] for it in ROWS], ids=name_of)
def test_it_builds_and_trains(row):
    subject = checks_of(row)[0].subjects[0]
    model, inputs = tzoo.build(subject.sized(LENGTH)), subject.sample(padded(LENGTH)).arguments
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def loss():
        torch.manual_seed(0)
        output = model(**inputs).flatten(0, -2)
        return torch.nn.functional.cross_entropy(output, torch.zeros(len(output)).long())

    before = loss()
    before.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    assert loss() < before


def test_each_pair_that_is_left_out_is_refused_for_a_reason_that_the_docs_give():
    page = (registry.ROOT / "docs" / "catalogue.md").read_text().lower()
    reasons = {message.rpartition("cannot be used here: ")[2].lower() for message in REFUSALS}
    assert reasons and [reason for reason in reasons if reason not in page] == []
