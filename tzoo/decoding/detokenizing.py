"""From the ids that a model writes to the text that a reader sees."""

from collections.abc import Iterable, Iterator
from os.path import commonprefix

from tokenizers.decoders import DecodeStream

from tzoo.data.tokenizer import Tokenizer
from tzoo.decoding.prompts import Prompts

# Whether clean-up drops a space depends on at most this many following characters.
_CLEAN_UP_REACH = 3


class Detokenizer:
    """Hides special tokens unless asked. The unknown token is always shown: it stands for text."""

    def __init__(self, tokenizer: Tokenizer, prompts: Prompts, special_tokens: bool) -> None:
        self.tokenizer, self.prompts = tokenizer, prompts
        self.hidden = set() if special_tokens else tokenizer.special_ids - {tokenizer.unknown_id}
        # Cleaning up could undo the match of a constraint.
        self.cleans = tokenizer.config.clean_up_tokenization_spaces and not prompts.grammar

    def text(self, row: int, new: list[int]) -> str:
        lead, shown = self._lead(row), [token for token in new if self._shows(token)]
        whole, before = (self.tokenizer.backend.decode(ids, False) for ids in (lead + shown, lead))
        text = whole[len(commonprefix([whole, before])) :]  # noqa: RUF071 (these are no paths)
        return self.tokenizer.cleaned(text) if self.cleans else text

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """The first row's text in pieces of whole characters, each as soon as it is certain."""
        decoder = DecodeStream(self._lead(0), skip_special_tokens=False)
        new, held, sent = [], "", 0
        for token in tokens:
            new.append(token)
            if self._shows(token):
                held += decoder.step(self.tokenizer.backend, token) or ""
            if held and not (self.cleans and " " in held[-_CLEAN_UP_REACH:]):
                piece, held = self.tokenizer.cleaned(held) if self.cleans else held, ""
                sent += len(piece)
                yield piece
        if rest := self.text(0, new)[sent:]:
            yield rest

    def _shows(self, token: int) -> bool:
        return token not in self.hidden and token not in self.prompts.ends

    def _lead(self, row: int) -> list[int]:
        """The tokens before the new ones, which decide whether a space comes first."""
        before = [] if self.prompts.source else self.prompts.contents[row]
        return [token for token in before if token not in self.hidden]
