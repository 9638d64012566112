"""The characters that a tokenizer loses without an unknown token, as T5 loses line breaks."""

import unicodedata
from collections.abc import Iterable

from tzoo.data.tokenizer import Tokenizer


def lost_characters(tokenizer: Tokenizer, texts: Iterable[str]) -> list[str]:
    """Those of `texts` that do not come back. Spacing is none, nor what an uncased one folds."""

    def returned(character: str) -> str:
        return tokenizer.decode(tokenizer.encode(f"a{character}a", framed=False))

    uncased = "b" in returned("B")

    def plain(text: str) -> str:
        text = unicodedata.normalize("NFD", text.casefold() if uncased else text)
        return "".join(c for c in text if not (uncased and unicodedata.category(c) == "Mn"))

    return [
        character
        for character in sorted(set().union(*texts) - set("\t\r"))
        if unicodedata.category(character) != "Zs"
        and plain(character) not in plain(returned(character))
        and tokenizer.unknown_id not in tokenizer.encode(character, framed=False)
    ]
