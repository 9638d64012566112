"""Zero-shot classification with a dual encoder."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from tzoo.core.errors import TzooError
from tzoo.data.captions import GAP, PROMPT, with_gap
from tzoo.data.sentences import model_inputs
from tzoo.models.base import Model
from tzoo.models.dual_encoder import DualEncoderModel


def label_embeddings(
    model: Model, labels: Sequence[str] | None, templates: Sequence[str] | None, batch_size: int
) -> Tensor:
    """(labels, width): each label's mean embedding over templates, divided by the temperature."""
    if model.options.interface != "dual_encoder":
        raise TzooError("labels and templates are for a dual_encoder; this model has its own.")
    model = cast(DualEncoderModel, model)
    if not (model.tokenizer and model.preprocess):
        raise TzooError("this model lacks a tokenizer or preprocessing. Train it, or load one.")
    if isinstance(labels, str) or len(labels or ()) < 2:
        raise TzooError(
            "a dual encoder chooses among labels that you name. Give two or more, as in "
            "--label cat --label dog, or labels=['cat', 'dog']."
        )
    assert labels
    wordings = [templates] if isinstance(templates, str) else templates or [PROMPT]
    if not all(isinstance(text, str) and text.strip() for text in [*labels, *wordings]):
        raise TzooError("a label or template is empty or no text. Write it out.")
    if len(set(labels)) < len(labels):
        raise TzooError(f"the label '{max(labels, key=labels.count)}' is given twice. Remove one.")
    try:
        texts = [with_gap(wording).replace(GAP, label) for label in labels for wording in wordings]
        "".join(texts).encode()
    except ValueError as error:
        raise TzooError(f"labels and templates: {error}.") from None
    rows, found = [model.tokenizer.encode(text) for text in texts], []
    for start in range(0, len(rows), batch_size):
        batch = model_inputs(rows[start : start + batch_size], model.tokenizer.pad_id or 0)
        found.append(model(**{key: x.to(model.log_scale.device) for key, x in batch.items()}))
    means = torch.cat(found).unflatten(0, (len(labels), -1)).mean(1)
    return F.normalize(means, dim=-1) * model.scale
