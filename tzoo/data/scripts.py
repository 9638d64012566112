"""Scripts that put no spaces between words, as patterns of the `regex` package."""

_NAMES = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Tibetan", "Myanmar", "Khmer")
_SCRIPTS = "".join(rf"\p{{{name}}}" for name in _NAMES)

UNSPACED_LETTER = rf"(?:(?=[\p{{L}}\p{{N}}])[{_SCRIPTS}]\p{{M}}*)"
"""One letter of such a script, with its marks."""
