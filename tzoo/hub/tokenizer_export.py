"""A model's tokenizer for other programs, which must read text as `predict` does."""

import json
from typing import Any

import tokenizers
from tokenizers import normalizers

from tzoo.data.tokenizer import ROLE_KEYS, Tokenizer
from tzoo.models.base import Model


def for_transformers(model: Model, tokenizer: Tokenizer) -> dict[str, str]:
    """The files, by name. They make `transformers` use tokenizer.json as it is."""
    typed, limit = getattr(model.options, "token_types", 0) > 1, _limit(model, tokenizer)
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *["token_type_ids"] * typed, "attention_mask"],
        **({"model_max_length": limit} if limit else {}),
        **{ROLE_KEYS[role]: token for role, token in tokenizer.roles.items()},
        **tokenizer.config.model_dump(exclude={"extras", "model_max_length"}),
        **tokenizer.config.extras,
    }
    if _fills_masks(model):  # transformers reads all special tokens or none
        config["split_special_tokens"] = False
    elif config.get("chat_template") and config["split_special_tokens"]:
        # The template's own tokens must be read, and those in a message must stay text.
        config |= {"split_special_tokens": False, "sanitize_control_tokens": True}
    return {
        "tokenizer.json": _backend(model, tokenizer).to_str(),
        "tokenizer_config.json": json.dumps(config, indent=2, ensure_ascii=False) + "\n",
    }


def standalone(model: Model, tokenizer: Tokenizer) -> str:
    """One file for the `tokenizers` library, which also cuts and pads."""
    backend, writes = _backend(model, tokenizer), _writes(model)
    if not (tokenizer.reads_special or writes):
        # The file has no switch for this. Its vocabulary and frame keep these tokens' ids.
        spec, kept = json.loads(backend.to_str()), [tokenizer.mask_id] * _fills_masks(model)
        spec["added_tokens"] = [
            token
            for token in spec["added_tokens"]
            if not token["special"] or token["id"] in kept or not _in_model(backend, token)
        ]
        backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    pad = tokenizer.pad_id or 0
    backend.enable_padding(pad_id=pad, pad_token=backend.id_to_token(pad) or "")
    if limit := model.reading_length if model.options.num_classes else model.options.length_limit:
        continues = writes and model.options.interface == "decoder"
        tags = model.options.head.entry().name == "token_classifier"
        backend.enable_truncation(
            limit,
            stride=tags * (limit - len(tokenizer.frame())) // 2,  # the rest is in `overflowing`
            direction="left" if continues else tokenizer.config.truncation_side,
        )
    return backend.to_str()


def _backend(model: Model, tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    backend = tokenizer.new_backend()
    if tokenizer.strips and model.options.head.entry().name == "classifier":
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Strip(), *own])
    mask = tokenizer.roles.get("mask")
    if mask and _fills_masks(model) and not tokenizer.reads_special and tokenizer.joins_spaces:
        backend.add_special_tokens([tokenizers.AddedToken(mask, lstrip=True, special=True)])
    return backend


def _limit(model: Model, tokenizer: Tokenizer) -> int | None:
    if model.options.num_classes:
        return model.reading_length
    limits = tokenizer.config.model_max_length, model.options.length_limit
    return min(filter(None, limits), default=None)


def _in_model(backend: tokenizers.Tokenizer, token: dict[str, Any]) -> bool:
    return backend.model.token_to_id(token["content"]) is not None


def _writes(model: Model) -> bool:
    return model.options.causal and model.options.head.entry().name == "lm"


def _fills_masks(model: Model) -> bool:
    return not model.options.causal and model.options.head.entry().name == "lm"
