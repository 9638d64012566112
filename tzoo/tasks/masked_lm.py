"""BERT's objective."""

from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, model_validator

from tzoo.core.errors import OptionError, TzooError
from tzoo.data.base import IGNORED, Batch, Data, Needs, Split
from tzoo.data.noise import uniform
from tzoo.models.base import Family
from tzoo.tasks.base import Metrics, default_metrics
from tzoo.tasks.token_prediction import TokenPrediction, noise_seeds, real_tokens


class MaskedLm(TokenPrediction):
    """Restore a share of the tokens from the others (Devlin et al., 2019)."""

    families = ("encoder",)

    rate: Annotated[float, Field(gt=0, le=1)] = 0.15
    """The share of each row's ordinary tokens that are chosen and scored; at least one is."""
    masked: Annotated[float, Field(ge=0, le=1)] = 0.8
    """The share of the chosen tokens that become the mask token."""
    replaced: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The share of the chosen tokens that become a random one. The rest stay as they are."""
    metrics: Metrics = default_metrics("loss", "perplexity", "accuracy")
    """What evaluation reports; the first is the main one."""

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.masked + self.replaced > 1:
            raise OptionError(
                "masked",
                f"masked ({self.masked}) and replaced ({self.replaced}) add up to more than 1. "
                "Lower one of them.",
            )
        return self

    def needs(self, model: Family) -> Needs:
        return Needs("text", summarized=True, max_length=model.length_limit)

    def batch(
        self, data: Data, split: Split, rows: np.ndarray, seeds: np.ndarray, model: Family
    ) -> Batch:
        tokenizer = data.tokenizer
        if tokenizer is None or tokenizer.mask_id is None:
            raise TzooError("masked_lm needs a tokenizer with a mask token, such as bpe or BERT's.")
        text = dict(split.batch(rows, seeds))
        ids = text["input_ids"].numpy()
        ordinary = np.ones(tokenizer.vocab_size, bool)
        ordinary[list(tokenizer.special_ids)] = False
        eligible = ordinary[ids] & (real_tokens(text) & text.pop("scored", True)).numpy()
        order, fate, draw = uniform(noise_seeds(data, split, rows, seeds), ids.shape[1], streams=3)

        quota = np.maximum(np.round(eligible.sum(1, keepdims=True) * self.rate), 1).astype(int)
        order = np.where(eligible, order, np.inf)
        chosen = eligible & (order <= np.take_along_axis(np.sort(order), quota - 1, axis=1))
        random_ids = np.flatnonzero(ordinary)[(draw * ordinary.sum()).astype(int)]
        corrupted = np.select(
            [chosen & (fate < self.masked), chosen & (fate < self.masked + self.replaced)],
            [tokenizer.mask_id, random_ids],
            ids,
        )
        targets = np.where(chosen, ids, IGNORED)
        return text | {"input_ids": torch.tensor(corrupted), "targets": torch.tensor(targets)}
