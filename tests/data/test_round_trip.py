"""What a tokenizer loses of a target without an unknown token is named."""

import pytest
import tokenizers
from tokenizers import normalizers

from tzoo.data.tokenizer import Tokenizer
from tzoo.data.tokenizer_types import Byte

TARGETS = ["Good\nday", "Café  au\tlait", "no\N{NO-BREAK SPACE}loss"]


def normalizing(*steps):
    plain = Byte().fit(list)
    backend = plain.new_backend()
    backend.normalizer = normalizers.Sequence(list(steps))
    return Tokenizer(backend, plain.roles)


SPACING = normalizers.Replace(tokenizers.Regex(r"\s+"), " ")
UNCASED = normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()


@pytest.mark.parametrize("form", ["pairs", "text"])
@pytest.mark.parametrize(
    ("steps", "lost"),
    [((), ""), (UNCASED, ""), ((SPACING,), "'\\n'"), (UNCASED[:2], "'é'")],
)
def test_lost_characters_get_a_notice(prepare, form, steps, lost):
    options = {"type": "table", "test": [("a text", target) for target in TARGETS]}
    data = prepare(options, form, tokenizer=normalizing(*steps), shifted=form == "text")
    texts = [notice.text for notice in data.notices if notice.kind == "unknown"]
    assert len(texts) == bool(lost)
    assert all(text.startswith("1 of its") and f"replaces: {lost}." in text for text in texts)
