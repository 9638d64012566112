"""The figures' fonts: which ones users' names need, and embedding one in an SVG."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fontTools import subset
from fontTools.ttLib import TTFont
from matplotlib import get_data_path
from matplotlib.font_manager import findSystemFonts, fontManager
from matplotlib.ft2font import FT2Font

# Both come with matplotlib. The first matches a paper set in Times, and is quick to embed.
MAIN, SECOND = "STIXGeneral", "DejaVu Sans"


@contextmanager
def for_text(text: str) -> Iterator[tuple[list[str], set[str]]]:
    """Yields the font families that `text` needs, and its characters that no font has."""
    known = len(fontManager.ttflist)
    try:
        families, lacking = _covering(set(text))
        if lacking:  # matplotlib's list lacks the fonts that were installed after its first use
            for path in set(findSystemFonts()) - {font.fname for font in fontManager.ttflist}:
                with suppress(OSError, RuntimeError):  # such as a font of bitmaps
                    fontManager.addfont(path)
            families, lacking = _covering(set(text))
        yield families, lacking
    finally:
        del fontManager.ttflist[known:]


def embedded(svgs: dict[str, bytes]) -> dict[str, bytes]:
    """Embeds the main font's glyphs in each SVG, since a wider fallback font would overflow."""
    cutter = subset.Subsetter(subset.Options(hinting=False, drop_tables=["FFTM"]))
    cutter.populate(text=b"".join(svgs.values()).decode())
    with TTFont(Path(get_data_path(), "fonts/ttf", f"{MAIN}.ttf"), recalcTimestamp=False) as font:
        cutter.subset(font)
        font.flavor = "woff"
        font.save(stream := io.BytesIO())
    source = f"url(data:font/woff;base64,{base64.b64encode(stream.getvalue()).decode()})"
    rule = f"@font-face {{font-family: {MAIN}; src: {source}}}</style>".encode()
    return {name: svg.replace(b"</style>", rule, 1) for name, svg in svgs.items()}


def _covering(characters: set[str]) -> tuple[list[str], set[str]]:
    upright = [
        font
        for font in fontManager.ttflist
        if font.style == "normal" and font.weight in (400, "normal")
        if not font.name.startswith("Last Resort")  # it has a placeholder for every character
    ]
    upright.sort(key=lambda font: (not font.fname.endswith(".ttf"), font.name))
    upright.sort(key=lambda font: (font.name != MAIN, font.name != SECOND))
    families = []
    for font in upright:
        if characters and Path(font.fname).exists():
            face = FT2Font(font.fname)
            if found := {each for each in characters if face.get_char_index(ord(each))}:
                families.append(font.name)
                characters = characters - found
    return families, characters
