"""The options of generation, with the names and meanings that `transformers` gives them."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, model_validator
from pydantic.json_schema import SkipJsonSchema

from tzoo.core.errors import OptionError, TzooError
from tzoo.core.options import Options, parse

MAX_TOKENS = 1_000_000
MAX_COPIES = 1024
MAX_GUESSES = 256

Length = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Copies = Annotated[int, Field(ge=1, le=MAX_COPIES)]
Share = Annotated[float, Field(ge=0, le=1)]
Ids = tuple[NonNegativeInt, ...]
Phrase = Annotated[Ids, Field(min_length=1)]

LIMITS = frozenset({"max_length", "max_new_tokens"})
# The options of sampling, each with the value at which it does nothing.
_SAMPLING = {
    **{"temperature": 1.0, "top_k": None, "top_p": 1.0, "typical_p": 1.0},
    **{"min_p": 0.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0},
}
# Unsupported options of `transformers`, each with the value at which it does nothing.
_OFF = {
    **{"num_beam_groups": 1, "diversity_penalty": 0, "penalty_alpha": 0, "guidance_scale": 1},
    **{"token_healing": False, "use_mtp": False, "is_assistant": False},
}
# These choose how `transformers` computes or what else it returns, and change no token.
_IDLE = (
    r"_.*|transformers_version|use_cache|cache_.*|max_cache_len|output_.*|return_dict.*"
    r"|.*compile.*|low_memory|prefill_chunk_size|continuous_batching_config|remove_invalid_values"
    r"|(num_)?assistant_.*|target_lookbehind|prompt_lookup_num_tokens|max_matching_ngram_size"
    r"|speculation_type|bos_token_id"
)
_FORMAT_1 = {
    **{"min_new_tokens": 0, "num_beams": 1, "length_penalty": 1.0, "early_stopping": False},
    **{"no_repeat_ngram_size": 0, "repetition_penalty": 1.0},
}


def _read_json(given: Any) -> Any:
    try:
        return json.loads(given if isinstance(given, str) else json.dumps(given))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"is no JSON ({error})") from None


class Generation(Options):
    """An option that is unset follows the model's own settings, if it has that one."""

    max_new_tokens: Length | None = None
    """Tokens to write at most; if unset, 20, or in seq2seq as many as the model was made for."""
    max_length: Length | None = None
    """The same limit, counting a decoder's prompt or seq2seq's start token, but no padding."""
    min_new_tokens: Annotated[int, Field(ge=0, le=MAX_TOKENS)] | None = None
    """The end token is barred until this many are written."""
    min_length: Annotated[int, Field(ge=0, le=MAX_TOKENS)] | None = None
    """The same bound, counted as `max_length` is."""
    context: Annotated[int, Field(ge=2)] | None = None
    """The model reads at most this many tokens; when they are full, the older half is dropped."""
    do_sample: bool | None = None
    """Draws each token at random; if unset, when an option of sampling is given."""
    temperature: PositiveFloat | None = None
    """Divides the logits before drawing."""
    top_k: NonNegativeInt | None = None
    """Draws from this many likeliest tokens; 50 if unset, and all if 0."""
    top_p: Share | None = None
    """Draws from the fewest tokens whose probabilities add up to this."""
    min_p: Share | None = None
    """Draws from tokens that are at least this share as likely as the likeliest."""
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Like `top_p`, but takes first the tokens whose surprise is nearest to the entropy."""
    epsilon_cutoff: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Draws from tokens that are at least this likely."""
    eta_cutoff: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Like `epsilon_cutoff`, but lower where the entropy is high."""
    seed: NonNegativeInt | None = None
    """Fixes the draws; if unset, they follow torch's global seed."""
    num_beams: Copies | None = None
    """Hypotheses that beam search keeps for each prompt; 1 if unset."""
    length_penalty: Annotated[float, Field(ge=-20, le=20)] | None = None
    """A finished beam's log-probability is divided by its length to this power; 1 if unset."""
    early_stopping: bool | Literal["never"] | None = None
    """Search ends once `num_beams` have finished (true), a better one is unlikely, or `never`."""
    renormalize_logits: bool | None = None
    """Beams are ranked by probabilities that add up to 1 again after every other rule."""
    num_return_sequences: Copies = 1
    """Results for each prompt: the best beams, or separate draws."""
    no_repeat_ngram_size: NonNegativeInt | None = None
    """No run of this many tokens occurs twice, the prompt included."""
    repetition_penalty: PositiveFloat | None = None
    """Above 1, makes tokens that have occurred less likely."""
    encoder_no_repeat_ngram_size: NonNegativeInt | None = None
    """No run of this many tokens is copied from the source or prompt."""
    encoder_repetition_penalty: PositiveFloat | None = None
    """Above 1, makes the tokens of the source or prompt more likely."""
    exponential_decay_length_penalty: tuple[NonNegativeInt, PositiveFloat] | None = None
    """`[start, factor]`: after `start` new tokens, the end grows likelier by `factor` a step."""
    bad_words_ids: tuple[Phrase, ...] | None = None
    """Runs of ids that are never written."""
    sequence_bias: tuple[tuple[Phrase, float], ...] | None = None
    """`[ids, bias]` pairs: the bias is added to the score of the id that completes the run."""
    suppress_tokens: Ids | None = None
    """Ids that are never written."""
    begin_suppress_tokens: Ids | None = None
    """Ids that are not written first."""
    forced_bos_token_id: NonNegativeInt | None = None
    """The id that follows the start token."""
    forced_eos_token_id: NonNegativeInt | Phrase | None = None
    """The last id of a text that reaches the length limit."""
    regex: str | None = None
    """The new text matches this regular expression as a whole."""
    json_schema: Annotated[dict[str, Any], BeforeValidator(_read_json)] | None = None
    """The new text is JSON that fits this schema, given as a mapping or as JSON."""
    eos_token_id: NonNegativeInt | Ids | None = None
    """The ids that end a text; the model's own if unset, and none if empty."""
    pad_token_id: NonNegativeInt | None = None
    """Fills rows that end early; if unset, the model's own, or else its end token."""
    decoder_start_token_id: NonNegativeInt | None = None
    """What a seq2seq decoder begins with; the model's own if unset."""
    cache_implementation: Literal["static", "dynamic"] | None = None
    """If unset, `static` on a GPU and for one text, where the model allows: steps are replayed."""
    compile: bool | None = None
    """Compiles the static step; if unset, on a GPU once enough steps were taken to repay it."""
    prompt_lookup_num_tokens: Annotated[int, Field(ge=0, le=MAX_GUESSES)] | None = None
    """Tokens to guess at most from the text so far; if unset, 15 for one text on a CPU."""
    assistant_model: SkipJsonSchema[Any] = Field(None, exclude=True)
    """A smaller model with the same tokenizer, which guesses instead. Not for run files."""

    @classmethod
    def over(cls, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Self:
        """The options `given`, over those of a model's `defaults` that still have an effect."""
        given = {key: value for key, value in given.items() if value is not None}
        defaults = {"num_beams": 1} | cls._offered(defaults)
        idle, asks_to_sample = set[str](), bool(given.keys() & _SAMPLING.keys())
        if given.keys() & LIMITS or defaults.get("max_new_tokens"):
            idle |= LIMITS if "max_length" in given else {"max_length"}
        if given.keys() & {"min_length", "min_new_tokens"} or "min_new_tokens" in defaults:
            idle |= {"min_length", "min_new_tokens"} if "min_length" in given else {"min_length"}
        if asks_to_sample:
            idle.add("do_sample")
        if not given.get("do_sample", asks_to_sample or defaults.get("do_sample")):
            idle |= _SAMPLING.keys()
        if given.get("num_beams", defaults["num_beams"]) == 1:
            idle.add("length_penalty")
        if given.keys() & {"regex", "json_schema"}:  # the constraint says how the text ends
            idle |= {"min_length", "min_new_tokens", "forced_eos_token_id"}
        kept = {key: value for key, value in defaults.items() if key not in idle}
        limit = (kept | given).get("max_new_tokens")
        least = kept.get("min_new_tokens")
        if isinstance(limit, int) and isinstance(least, int) and least > limit:
            kept["min_new_tokens"] = limit
        return parse(cls, kept | given)

    @classmethod
    def _offered(cls, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """A model's settings without those that change nothing. Any other must be an option."""
        settings = {
            key: value
            for key, value in defaults.items()
            if not (value is None or re.fullmatch(_IDLE, key) or _OFF.get(key) == value)
        }
        if unknown := sorted(settings.keys() - cls.model_fields.keys()):
            raise TzooError(
                f"the checkpoint's generation settings hold '{unknown[0]}', which would not be "
                "honoured. Delete it from model.generation, or from generation_config.json."
            )
        return settings

    def as_format_1(self) -> Self:
        """With the values that a run of format 1 had, whatever its checkpoint preferred."""
        return self.changed({k: v for k, v in _FORMAT_1.items() if getattr(self, k) is None})

    @property
    def beams(self) -> int:
        return self.num_beams or 1

    @property
    def samples(self) -> bool:
        given = any(getattr(self, key) is not None for key in _SAMPLING)
        return given if self.do_sample is None else self.do_sample

    @property
    def speculation(self) -> str | None:
        """The option that asks for speculative decoding, if one does."""
        if self.assistant_model is not None:
            return "assistant_model"
        return "prompt_lookup_num_tokens" if self.prompt_lookup_num_tokens else None

    def named_ids(self) -> dict[str, list[int]]:
        """The token ids that each option names, which the vocabulary must hold."""
        return {
            "eos_token_id": as_list(self.eos_token_id),
            "decoder_start_token_id": as_list(self.decoder_start_token_id),
            "forced_bos_token_id": as_list(self.forced_bos_token_id),
            "forced_eos_token_id": as_list(self.forced_eos_token_id),
            "suppress_tokens": as_list(self.suppress_tokens),
            "begin_suppress_tokens": as_list(self.begin_suppress_tokens),
            "bad_words_ids": [i for ids in self.bad_words_ids or () for i in ids],
            "sequence_bias": [i for ids, _ in self.sequence_bias or () for i in ids],
        }

    @model_validator(mode="after")
    def _refuse_idle_options(self) -> Self:
        for one, other in (
            ("regex", "json_schema"),
            ("max_length", "max_new_tokens"),
            ("min_length", "min_new_tokens"),
            ("assistant_model", "prompt_lookup_num_tokens"),
        ):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise OptionError(one, f"give it or {other}, not both")
        if self.max_new_tokens and (self.min_new_tokens or 0) > self.max_new_tokens:
            raise OptionError("min_new_tokens", f"exceeds max_new_tokens, {self.max_new_tokens}")
        for key, neutral in _SAMPLING.items():
            if getattr(self, key) not in (None, neutral) and not self.samples:
                raise OptionError(key, "has no effect while do_sample is false. Drop one of them")
        if self.compile and self.cache_implementation == "dynamic":
            raise OptionError("compile", "needs the static cache. Drop cache_implementation")
        if not (self.assistant_model is None or callable(self.assistant_model)):
            raise OptionError("assistant_model", "expected a model that tzoo.load returned")
        if self.speculation and (self.compile or self.cache_implementation == "static"):
            raise OptionError(self.speculation, "needs the dynamic cache, and is never compiled")
        if self.speculation and self.beams > 1:
            raise OptionError(self.speculation, "beam search cannot guess ahead. Set num_beams=1")
        if self.num_beams == 1 and self.length_penalty not in (None, 1):
            raise OptionError("length_penalty", "it ranks beams. Set num_beams above 1")
        if self.num_return_sequences > self.beams and (self.beams > 1 or not self.samples):
            message = f"exceeds num_beams, {self.beams}. Add beams, or sample without them"
            raise OptionError("num_return_sequences", message)
        return self


def as_list(ids: int | Ids | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())
