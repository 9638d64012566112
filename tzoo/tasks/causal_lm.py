"""Next-token prediction."""

from functools import partial
from typing import Any, cast

import numpy as np
import torch
from pydantic import field_validator
from torch import Tensor, nn

from tzoo.blocks.context import AuxLoss
from tzoo.core.errors import TzooError
from tzoo.data.base import IGNORED, Batch, Data, Needs, Split
from tzoo.data.chat_template import ChatTemplate
from tzoo.data.conversations import Conversations
from tzoo.decoding.turns import turn_ends
from tzoo.models.base import Family, Model
from tzoo.models.text import TextFamily
from tzoo.ops.tokens import Tokens
from tzoo.tasks import by_position
from tzoo.tasks.base import Metrics, Record, default_metrics
from tzoo.tasks.multi_token import MultiToken
from tzoo.tasks.token_prediction import TokenPrediction, real_tokens, token_records


class CausalLm(TokenPrediction):
    """Predict each token from those before it in its document."""

    families = ("decoder",)
    keeps = (*TokenPrediction.keeps, "bytes", by_position.KEY)

    metrics: Metrics = default_metrics("loss", "perplexity", "bits_per_byte", "accuracy")
    """What evaluation reports; the first is the main one."""
    multi_token: MultiToken | None = None
    """Also trains on the tokens after the next; a number says how many. No metric counts them."""

    @field_validator("multi_token", mode="before")
    @classmethod
    def _count_tokens(cls, given: Any) -> Any:
        """`true` is one further token, and `false` or 0 is none."""
        return ({"tokens": int(given)} if given else None) if isinstance(given, int) else given

    def needs(self, model: Family) -> Needs:
        return Needs("text", shifted=True, max_length=model.length_limit, memory=model.memory_span)

    def model_options(self, data: Data, model: Family) -> dict[str, Any]:
        if data.length and (model.prefix_length or 0) > data.length:
            raise TzooError(
                f"model.attention.length: a prefix of {model.prefix_length} tokens leaves nothing "
                f"to predict in rows of {data.length}. Lower it, or raise data.length."
            )
        return super().model_options(data, model)

    def calibrate(self, model: Model, data: Data) -> None:
        """A model that learns to end its turns stops there, also once it is exported."""
        if isinstance(data.splits["train"], Conversations):
            template = ChatTemplate.of(data.tokenizer)
            assert template
            if (ends := turn_ends(model, template)) != [model.special.end]:
                model.generation = model.generation | {"eos_token_id": ends}

    def batch(
        self, data: Data, split: Split, rows: np.ndarray, seeds: np.ndarray, model: Family
    ) -> Batch:
        text = split.batch(rows, seeds)
        documents = text.get("segment_ids", real_tokens(text).long())
        scored = (documents[:, 1:] == documents[:, :-1]) & (documents[:, 1:] != 0)
        if "scored" in text:
            scored &= text["scored"][:, 1:]
        if model.prefix_length:
            # The tokens of a prefix see each other, so predicting one would be copying it.
            tokens = Tokens.of(text["input_ids"], segment_ids=documents)
            scored &= tokens.position[:, 0, 1:] >= model.prefix_length
        inputs = {key: value[:, :-1] for key, value in text.items() if key != "scored"}
        return inputs | {"targets": text["input_ids"][:, 1:].where(scored, IGNORED)}

    def scaffold(self, model: Family) -> nn.Module | None:
        return self.multi_token.build(cast(TextFamily, model)) if self.multi_token else None

    def loss(self, model: Model, batch: Batch, aux_losses: list[AuxLoss] | None) -> Tensor:
        next_token_loss = partial(super().loss, model, batch, aux_losses)
        further: Any = model.scaffold
        # The further tokens add to the gradient only, and a finished model has lost their layers.
        if self.multi_token and further and torch.is_grad_enabled():
            return further.added_to(next_token_loss, model, batch["targets"], aux_losses)
        return next_token_loss()

    def records(
        self, model: Model, batch: Batch, split: Split, rows: np.ndarray, final: bool
    ) -> list[Record]:
        assert model.tokenizer
        losses, predicted = self.token_scores(model, batch)
        records = token_records(model, batch, losses, predicted)
        tokens = Tokens.of(
            batch["input_ids"], batch.get("attention_mask"), batch.get("segment_ids")
        )
        positions = tokens.position[:, 0].expand_as(batch["targets"])
        rows_of = (each.cpu().numpy() for each in (batch["targets"], losses, positions))
        for record, targets, loss, position in zip(records, *rows_of, strict=True):
            scored = targets != IGNORED
            record["bytes"] = int(model.tokenizer.token_bytes[targets[scored]].sum())
            record[by_position.KEY] = by_position.binned(position[scored], loss[scored])
        return records
