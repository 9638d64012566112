"""Tells cells that list several labels from names that only hold a comma or a space."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

_HALF_OPEN = re.compile(r"\([^,]+,[^,]+\]|\[[^,]+,[^,]+\)")
_BRACKETED = re.compile(r"""\[\s*(\d*|['"].*|.*[,;].*|\d[\d\s]*)\s*\]|[({]['"].*[)}]""")
_SEPARATOR = r"[;|]|(?<!\d),|,(?!\d{3}\b)"  # not the comma of 10,000


def label_lists(labels: Sequence[str]) -> list[str]:
    """Those of a column's distinct `labels` that are lists, judged by each other."""
    if any(map(_HALF_OPEN.fullmatch, labels)):  # bins of a number, as pandas and R write them
        return []
    alone = set(labels)
    parts = {label: _parts(label, _SEPARATOR) for label in labels}
    cells_with = Counter(part for each in parts.values() for part in set(each))
    places = defaultdict(set)
    for each in (each for each in parts.values() if len(each) > 1):
        for place, part in enumerate(each):
            places[part].add(place)

    def is_list(label: str) -> bool:
        if _BRACKETED.fullmatch(label) or _all_in(_parts(label, "[,;|]"), alone):
            return True
        shared = [cells_with[part] > 1 for part in parts[label]]
        if len(shared) < 2:
            return False
        if ", " not in label or all(map(str.isdigit, parts[label])):
            return any(shared)
        # In `Portland, OR` or `Yes, maybe` each part keeps its place. In a list it does not.
        return all(shared) and any(len(places[part]) > 1 for part in parts[label])

    spaced = [
        label
        for label in labels
        if re.fullmatch(r"\d+( +\d+)+", label) or _all_in(_parts(label, r"[\s/+&]"), alone)
    ]
    # One alone may be a name, as `shirt dress` is beside `shirt` and `dress`.
    return [*filter(is_list, labels), *(spaced if len(spaced) > 1 else ())]


def _parts(label: str, separators: str) -> list[str]:
    return [bare for part in re.split(separators, label) if (bare := part.strip(" []()'\""))]


def _all_in(parts: list[str], known: set[str]) -> bool:
    return len(set(parts)) > 1 and known.issuperset(parts)
