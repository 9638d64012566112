"""What a run on chat data assumes where its file is silent."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from tzoo.core.notices import Notice
from tzoo.data.chat import Chat

BATCH_SIZE = 8
_EPOCHS = 3
_EPOCHS_FOR_FACTS, _FEWEST_STEPS, _MOST_STEPS_FOR_FACTS = 20, 100, 300
_FEWEST_TO_DIVIDE = 200  # conversations, of which the usual tenth is then 20
LEARNT_WHOLE = Notice(
    "changed",
    "",
    f"No conversation is held out for validation, since there are fewer than {_FEWEST_TO_DIVIDE}. "
    "For a score, set data.val to a file or a fraction.",
)


def filled(document: Any) -> Any:
    """A run's document, with the task and the batches that suit chat data if it has such."""
    data = document.get("data") if isinstance(document, Mapping) else None
    if not (isinstance(data, Mapping) and data.get("type") == "chat"):
        return document
    train = document.get("train", {})
    if isinstance(train, Mapping):
        # Packed batches have no padding to save, so they may as well be drawn at random.
        usual: dict[str, Any] = {"group_by_length": False}
        if not (train.get("batch_size") or train.get("batch_tokens")):
            usual["batch_size"] = BATCH_SIZE
        train = {**train, **{key: it for key, it in usual.items() if train.get(key) is None}}
    return {**document, "task": document.get("task", "causal_lm"), "train": train}


def steps_for(per_epoch: int) -> int:
    """A trained model's budget. A few facts need many more passes than a large set does."""
    for_facts = min(_EPOCHS_FOR_FACTS * per_epoch, _MOST_STEPS_FOR_FACTS)
    return max(_EPOCHS * per_epoch, for_facts, _FEWEST_STEPS)


def is_too_small_to_divide(data: Chat) -> bool:
    """A small file is most often a list of facts, and those held out would never be learnt."""
    return (
        0 < len(list(islice(data.training_conversations(), _FEWEST_TO_DIVIDE))) < _FEWEST_TO_DIVIDE
    )
