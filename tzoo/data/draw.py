"""Draws held-out rows. Duplicates stay together, and rows already trained on are not drawn."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from tzoo.core.errors import TzooError
from tzoo.core.notices import Notice
from tzoo.data.hashes import among, hash_set
from tzoo.data.history import SeenData

_TRAIN = -1


def stratified_order(strata: Sequence[Hashable]) -> tuple[np.ndarray, list[list[int]]]:
    """All rows, ordered so that any run of them is stratified, and the rows of each stratum."""
    members = defaultdict(list)
    # RandomState, whose stream NumPy never changes: the draw is the same on every machine.
    for row in np.random.RandomState(0).permutation(len(strata)):
        members[strata[row]].append(row)
    rank = np.empty(len(strata))
    for rows in members.values():
        rank[rows] = (np.arange(len(rows)) + 0.5) / len(rows)
        rank[rows[-1]] = np.inf  # one row of each stratum stays in training
    return rank.argsort(kind="stable"), list(members.values())


def draw(
    order: np.ndarray,
    keys: np.ndarray,
    wanted: Mapping[str, int],
    barred: np.ndarray,
    history: SeenData,
    taken: Mapping[str, np.ndarray] | None = None,
    strata: Sequence[Sequence[int]] = (),
) -> dict[str, np.ndarray]:
    """The rows of each split, about as many as `wanted`, from the front of `order`.

    Rows with one key go together, and none that is `barred` leaves training. What `history` held
    out comes first, so that the same rows give the same splits again. Keys that are `taken` for a
    split go there, however many they are. Each of the `strata` gets a row in each split, if it can.
    """
    taken = taken or {}
    distinct, first, group_of, sizes = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    # Each group of duplicates is queued at its first row, so a large one is no likelier drawn.
    queue = group_of[order[first[group_of[order]] == order]]
    queue = queue[np.bincount(group_of, barred)[queue] == 0]
    names, split_of = list(dict.fromkeys([*wanted, *taken])), np.full(len(distinct), _TRAIN)

    def fill(name: str, eligible: np.ndarray, whole: bool = False) -> None:
        groups = queue[eligible[queue] & (split_of[queue] == _TRAIN)]
        lacking = wanted[name] - sizes[split_of == names.index(name)].sum()
        # An earlier draw may have overshot by a part of one group; it is then kept as it was.
        if not (whole and sizes[groups].sum() - sizes[groups].max(initial=0) < lacking):
            groups = groups[_nearest(sizes[groups], lacking)]
        split_of[groups] = names.index(name)

    for name, theirs in taken.items():
        split_of[queue[among(distinct[queue], theirs)]] = names.index(name)
    for name in wanted:
        fill(name, among(distinct, history.held_out.get(name, hash_set())), whole=True)
    # Rows pass from one held-out split to the other only when no others are left.
    for eligible in (~history.was_held_out(distinct), np.ones(len(distinct), bool)):
        for name in wanted:
            fill(name, eligible)
    for number in range(len(wanted)):
        if number not in split_of and len(left := queue[split_of[queue] == _TRAIN]):
            split_of[left[sizes[left].argmin()]] = number
    if len(strata) > 1:
        class_of = np.empty(len(distinct), int)
        for stratum, rows in enumerate(strata):
            class_of[group_of[rows]] = stratum
        movable = queue[~history.was_held_out(distinct[queue])]
        for number in range(len(wanted)):
            _add_rare_classes(split_of, number, movable, class_of)
    numbered = {"train": _TRAIN} | {name: number for number, name in enumerate(names)}
    return {name: np.flatnonzero(split_of[group_of] == n) for name, n in numbered.items()}


def _add_rare_classes(
    split_of: np.ndarray, split: int, movable: np.ndarray, class_of: np.ndarray
) -> None:
    """Each class that `split` lacks takes the place of a group of the most overdrawn class."""
    totals = np.bincount(class_of)
    held = np.bincount(class_of[split_of == split], minlength=len(totals))
    due = totals * held.sum() / totals.sum()
    spare = movable[(split_of[movable] == _TRAIN) & (held[class_of[movable]] == 0)]
    drawn = movable[split_of[movable] == split]
    for group in spare[np.sort(np.unique(class_of[spare], return_index=True)[1])]:
        # A class keeps half of its due, so that many rare ones do not crowd out the others.
        givers = drawn[(held - 1 >= np.maximum(due / 2, 1))[class_of[drawn]]][::-1]
        if not len(givers):
            return
        given = givers[(held - due)[class_of[givers]].argmax()]
        split_of[group], split_of[given] = split, _TRAIN
        held[class_of[given]] -= 1
        drawn = drawn[drawn != given]


def _nearest(sizes: np.ndarray, total: int) -> list[int]:
    """The first groups that add up to about `total`, passing over any that overshoots it far."""
    chosen = list(range(sizes.cumsum().searchsorted(total, "right")))
    start, lacking = len(chosen), total - sizes[: len(chosen)].sum()
    while lacking > 0 and len(fitting := np.flatnonzero(sizes[start:] < 2 * lacking)):
        chosen.append(start + fitting[0])
        start, lacking = chosen[-1] + 1, lacking - sizes[chosen[-1]]
    return chosen


def size_notices(
    name: str, got: int, wanted: int, unit: str, seen: int, costly_share: float = 0
) -> list[Notice]:
    """Refuses a split of half its size or less. `seen` is how much the model was trained on.

    `costly_share` is its share of the distinct rows, where copies have made that large.
    """
    cause = f"copies stay on one side, and these {unit} are mostly copies"
    if seen:
        cause = f"the model or its teacher has been trained on {seen:,} of these {unit}"
    elif unit == "questions":
        cause = "all questions on a passage stay on one side"
    if 2 * got <= wanted:
        lower = f"lower data.{name}, " if got else ""
        raise TzooError(
            f"data.{name}: {cause}, so only {got:,} can be held out, not {wanted:,}. "
            f"Add new data, {lower}give data.{name} a file, or set it to 0."
        )
    texts = []
    if not 0.9 * wanted <= got <= 2 * wanted:
        texts.append(f"It holds {got:,} {unit}, not {wanted:,}: {cause}.")
    if costly_share:
        texts.append(
            f"With their copies it takes {costly_share:.0%} of the distinct {unit} out of "
            f"training; set {name}: 0, or give a file."
        )
    return [Notice("changed", name, " ".join(texts))] if texts else []
