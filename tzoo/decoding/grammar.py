"""Output that matches a regular expression or a JSON Schema, by way of llguidance."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tzoo.core.errors import TzooError
from tzoo.data.tokenizer import Tokenizer
from tzoo.decoding.options import Generation
from tzoo.models.base import Model
from tzoo.ops.host import upload

# With free white space, a model that is unsure writes nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STRICT = {"lenient": False, "coerce_one_of": False}


class Grammar:
    """What the new text must match. A matcher holds how far one row has got."""

    def __init__(self, option: str, start: Any, ends: tuple[int, ...]) -> None:
        self.option, self.start, self.ends = option, start, ends

    @classmethod
    def of(
        cls, model: Model, options: Generation, ends: tuple[int, ...], opens_text: bool
    ) -> Self | None:
        """`opens_text` tells that no prompt comes before the new tokens."""
        if options.regex is None and options.json_schema is None:
            return None
        option = "json_schema" if options.regex is None else "regex"
        try:
            from llguidance import LLMatcher
        except ImportError:
            raise TzooError(f"{option}: needs `pip install 'tzoo[constraints]'`.") from None
        tokenizer, table = model.target_tokenizer or model.tokenizer, model.output_table()
        if tokenizer is None or table is None:
            raise TzooError(f"{option}: constrains text, and this model has no tokenizer.")
        if not ends:
            raise TzooError(f"{option}: a match needs an end token. Give eos_token_id.")
        if options.regex is None:
            text = LLMatcher.grammar_from_json_schema(options.json_schema, _LAYOUT, _STRICT)  # type: ignore[arg-type]
        else:
            text = LLMatcher.grammar_from_regex(options.regex)
        vocabulary = _vocabulary(tokenizer, len(table), ends)
        if fault := LLMatcher.validate_grammar(text, vocabulary):
            raise TzooError(f"{option}: cannot be enforced. {fault.strip()[:600]}")
        if opens_text and tokenizer.drops_first_space:
            body = json.loads(text)["grammars"][0] | {"name": "body"}
            text = json.dumps({"grammars": [{"lark_grammar": 'start: " " @body'}, body]})
        return cls(option, LLMatcher(vocabulary, text, log_level=0), ends)

    def advanced(self, matchers: list[Any], parents: Sequence[int], tokens: list[int]) -> list[Any]:
        children = [matchers[parent].deep_copy() for parent in parents]
        for matcher, token in zip(children, tokens, strict=True):
            matcher.consume_token(token)
        return children

    def restrict(self, scores: Tensor, matchers: list[Any]) -> Tensor:
        """Bars each token after which the row could no longer match."""
        masks = [np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in matchers]
        for matcher in (matcher for matcher in matchers if matcher.is_error()):
            raise TzooError(
                f"{self.option}: no token continues the text ({matcher.get_error().splitlines()[0]}"
                "). Check that the model's vocabulary has every character that is asked for."
            )
        allowed = np.unpackbits(np.stack(masks), 1, scores.shape[1], "little").view(bool)
        return scores.masked_fill(upload(torch.from_numpy(~allowed), scores.device), -torch.inf)

    def finishes(self, tokens: list[int]) -> bool:
        """Whether the model ended the text, or nothing could follow it."""
        matcher = self.start.deep_copy()
        return tokens[-1] in self.ends or (matcher.consume_tokens(tokens) and matcher.is_stopped())


@lru_cache(maxsize=4)
def _vocabulary(tokenizer: Tokenizer, size: int, ends: tuple[int, ...]) -> Any:
    from llguidance import LLTokenizer, TokenizerWrapper

    adapter = _TokenizerAdapter(tokenizer, size, ends)
    return LLTokenizer(TokenizerWrapper(adapter), eos_token=list(ends))


class _TokenizerAdapter:
    """A tokenizer as llguidance reads it. Tokens that write no text are never allowed."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: tuple[int, ...]) -> None:
        pieces = [*tokenizer.pieces, *[b""] * size][:size]
        self.tokenizer, self.eos_token_id = tokenizer, ends[0]
        self.special_token_ids = [i for i, piece in enumerate(pieces) if i in ends or not piece]
        self.tokens = [piece or b"<%d>" % i for i, piece in enumerate(pieces)]
        self.ids = {piece: i for i, piece in enumerate(pieces) if piece and i not in ends}
        self.longest = max(map(len, self.ids))

    def __call__(self, text: bytes) -> list[int]:
        """Text that the grammar forces: in the model's usual tokens, if they spell just that."""
        usual = self.tokenizer.encode(text.decode(errors="ignore"), framed=False)
        known = all(i < len(self.tokens) and self.tokens[i] in self.ids for i in usual)
        if known and b"".join(self.tokens[i] for i in usual) == text:
            return usual
        found = []
        while starts := [n for n in range(1, self.longest + 1) if text[:n] in self.ids]:
            found.append(self.ids[text[: starts[-1]]])
            text = text[starts[-1] :]
        return found
